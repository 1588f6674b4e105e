"""Identifies the code that produced a result."""

from functools import cache
from pathlib import Path

import xxhash

import fedwarden_common
import fedwarden_lab
import fedwarden_server


@cache
def compute_code_version() -> str:
    """Return a digest of the source of every package that a simulation runs."""
    digest = xxhash.xxh3_64()
    for package in (fedwarden_common, fedwarden_server, fedwarden_lab):
        root = Path(package.__path__[0])
        for path in sorted(root.rglob("*.py")):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()
