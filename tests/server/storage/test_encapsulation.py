import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
STORAGE = ROOT / "server/fedwarden_server/storage"
SQL_ACCESS = re.compile(
    r"""import sqlite3|journal\.connection|\.select(_first)?\(\s*f?"|\.select_newest\("""
)


def test_only_the_storage_package_uses_sql():
    paths = [path for name in ("server", "lab", "deploy") for path in (ROOT / name).rglob("*.py")]
    matches = [path for path in paths if SQL_ACCESS.search(path.read_text())]
    assert matches
    assert [path for path in matches if not path.is_relative_to(STORAGE)] == []
