"""The digest cache, and uploads that overwrite pruned updates."""

import mmap
import sys
from contextlib import ExitStack

import pytest

from fedwarden_common.files import compute_file_digest
from fedwarden_server.storage import integrity
from fedwarden_server.storage.spare_files import SpareFilePool
from fedwarden_server.storage.upload_spool import UploadSpool

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
OLD_CONTENT = b"a pruned update"


@pytest.fixture
def pruned_path(tmp_path):
    (path := tmp_path / "pruned").write_bytes(OLD_CONTENT)
    return path


@pytest.fixture
def pool(tmp_path):
    return SpareFilePool(tmp_path / "spare")


def test_a_digest_is_reused_until_the_file_changes_or_it_expires(pruned_path, monkeypatch):
    digest, hashed_paths = compute_file_digest(pruned_path), []
    monkeypatch.setattr(
        integrity,
        "compute_file_digest",
        lambda path: hashed_paths.append(path) or compute_file_digest(path),
    )
    integrity.record_digest(pruned_path, digest)
    assert integrity.is_intact(pruned_path, digest)
    assert not hashed_paths
    assert not integrity.is_intact(pruned_path, "0" * 32)

    monkeypatch.setattr(integrity, "DIGEST_TTL_SECONDS", 0)
    integrity.record_digest(pruned_path, digest)
    assert integrity.is_intact(pruned_path, digest)
    assert len(hashed_paths) == 2

    monkeypatch.undo()
    integrity.record_digest(pruned_path, digest)
    pruned_path.write_bytes(OLD_CONTENT + b"!")
    assert not integrity.is_intact(pruned_path, digest)


@requires_linux
def test_old_content_never_counts_as_received(tmp_path, pool, pruned_path):
    inode, spool, path = pruned_path.stat().st_ino, UploadSpool(pool), tmp_path / "a" / "digest"
    pool.add_files([pruned_path])
    with pytest.raises(TimeoutError), spool.open_file(path, 0) as file:
        file.write(b"new")
        assert spool.count_bytes(path) == 3
        assert UploadSpool(pool).count_bytes(path) == 0  # as after a crash
        raise TimeoutError
    assert spool.count_bytes(path) == 3
    with spool.open_file(path, 2) as file:
        file.write(b"xt")
    assert (path.read_bytes(), path.stat().st_ino) == (b"next", inode)


@pytest.mark.parametrize("reference", ["descriptor", "mapping", "hard link"])
def test_a_file_that_is_still_referenced_is_not_overwritten(tmp_path, pool, pruned_path, reference):
    with ExitStack() as stack:
        if reference == "hard link":
            (link := tmp_path / "link").hardlink_to(pruned_path)
            read_content = link.read_bytes
        elif reference == "mapping":
            with pruned_path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
            read_content = stack.enter_context(mapping).read
        else:
            read_content = stack.enter_context(pruned_path.open("rb")).read
        pool.add_files([pruned_path])
        with UploadSpool(pool).open_file(tmp_path / "a" / "digest", 0) as file:
            file.write(b"new")
        assert read_content() == OLD_CONTENT


def test_the_pool_holds_at_most_one_round(tmp_path, pool):
    for round_number in range(3):
        paths = [tmp_path / f"{round_number}{name}" for name in "ab"]
        for path in paths:
            path.touch()
        pool.add_files(paths)
    assert len(list((tmp_path / "spare").iterdir())) == 2
    pool.delete_files()
    assert not (tmp_path / "spare").exists()
    assert not pool.take_file(tmp_path / "target")
