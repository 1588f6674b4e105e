"""`backup` and `restore`, on runs that are stepped in this process unless a test needs `serve`."""

import itertools
import json
import random
import shutil
import stat
import tracemalloc
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from fedwarden_common.errors import FedwardenError
from fedwarden_common.tokens import decode_token
from fedwarden_server.admin.actions import Action
from fedwarden_server.backup import snapshot
from fedwarden_server.backup.archive import INDEX_NAME
from fedwarden_server.backup.restoration import restore_backup
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.identity.invitations import redeem_invitation
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.rows import ClientRow
from support.harness import create_run_directory, run_cli, shift_weights

NAMES = ("a", "b", "c")


def run_rounds(root, last_round, *, leave_open=False):
    """Resumes the run up to `last_round`, and returns the digest of the latest verified model."""
    engine = RoundEngine(RunDirectory(root), durable=False)
    directory = engine.directory
    with closing(engine.journal) as journal:
        engine.check_storage()
        while (round_ := journal.get_latest_round()).number < last_round or not round_.vetted:
            if round_.vetted:
                round_ = engine.open_round(NAMES)
            for participation in journal.participations.select(
                "round = ? AND outcome = 'asked'", round_.number
            ):
                path = directory.incoming / participation.client
                base = load_file(directory.get_model_path(round_.base))
                save_file(shift_weights(base, 1 + NAMES.index(participation.client)), path)
                engine.submit_update(participation.client, round_.number, path, 10)
            if leave_open and round_.number == last_round:
                break
            engine.close_round(round_.number)
            assert engine.advance_to_job() is None
        return journal.get_latest_verified_round().vetted


def create_directory(root, model=None):
    directory = create_run_directory(
        root, model, run={"rounds": 99, "keep_models": 2, "keep_updates": 2}
    )
    (root / "model.py").write_text("from layers import build\n")
    (root / "layers.py").write_text("def build(): ...\n")
    with closing(directory.open_journal()) as journal:
        journal.clients.put(*(ClientRow(name=name, key_id=f"key-{name}") for name in NAMES))
    run_rounds(root, 2, leave_open=True)
    return directory


@pytest.fixture
def directory(tmp_path):
    """Round 2 is open, and has its updates."""
    return create_directory(tmp_path / "run")


@pytest.fixture
def archive(directory, tmp_path):
    assert create_backup(directory, tmp_path / "run.backup")[1] == []
    return tmp_path / "run.backup"


def read_tree(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def read_clients(directory):
    with closing(directory.open_journal()) as journal:
        return journal.get_clients_by_name()


def read_round_number(directory):
    with closing(directory.open_journal()) as journal:
        return journal.get_latest_round().number


def apply_action(directory, verb, client=None, **fields):
    open_backend(directory.root).apply_action(Action(verb=verb, client=client, **fields))


def test_a_run_restored_elsewhere_ends_on_the_same_model(directory, archive, tmp_path):
    target = RunDirectory(tmp_path / "new/machine")
    result = restore_backup(archive, target)
    assert (result.index.round, result.replaced_directory) == (2, None)
    assert "every revocation" in result.warnings[0]
    original, restored = read_tree(directory.root), read_tree(target.root)
    assert restored.keys() == original.keys()
    assert [name for name in original if original[name] != restored[name]] == [
        "state/journal.sqlite"
    ]
    for path in (archive, target.state, target.authority_file, target.settings_file):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert run_rounds(target.root, 5) == run_rounds(directory.root, 5)


def test_files_that_are_pruned_during_a_backup_are_in_it(directory, tmp_path, monkeypatch):
    take_snapshot, needed_paths = snapshot._take_snapshot, [directory.get_update_path(2, "a")]
    with closing(directory.open_journal()) as journal:
        needed_paths.append(directory.get_model_path(journal.get_round(2).base))

    def take_snapshot_then_prune(*arguments):
        files = take_snapshot(*arguments)
        run_rounds(directory.root, 12)
        return files

    monkeypatch.setattr(snapshot, "_take_snapshot", take_snapshot_then_prune)
    create_backup(directory, tmp_path / "run.backup")
    assert not any(path.exists() for path in needed_paths)
    assert restore_backup(tmp_path / "run.backup", RunDirectory(tmp_path / "copy")).index.round == 2
    assert run_rounds(tmp_path / "copy", 12) == run_rounds(directory.root, 12)


def test_the_commands_beside_a_running_coordinator(new_run, tmp_path):
    run = new_run(run={"rounds": 2}).serve()
    a, b = run.connect_clients("a", "b")
    a.submit_update(1)
    archive = tmp_path / "run.backup"
    assert json.loads(run_cli("backup", archive, "-d", run.root, "--json").stdout)["round"] == 1
    result = run_cli("restore", archive, "-d", run.root, check=False)
    assert "Stop that process first" in result.stderr
    b.submit_update(1)
    a.submit_update(2, 50)
    run.process.kill()
    run.process.wait()
    assert (run.directory.state / "journal.sqlite-wal").stat().st_size

    assert "restored round 1" in run_cli("restore", archive, "-d", run.root).stdout
    assert not list(run.directory.state.glob("journal.sqlite-*"))
    (replaced_root,) = run.root.glob("replaced-*")
    assert read_round_number(RunDirectory(replaced_root)) == 2
    run.serve()
    a, b = run.connect(a.root), run.connect(b.root)
    for peer, round_number in ((b, 1), (a, 2), (b, 2)):
        peer.submit_update(round_number)
    run.finish()
    np.testing.assert_allclose(
        run.export_model()["bias"], run.export_model(0)["bias"] + 2, rtol=1e-6
    )


def test_a_truncated_corrupted_or_foreign_file_changes_nothing(directory, archive, tmp_path):
    content, generator, path = archive.read_bytes(), random.Random(0), tmp_path / "bad.backup"
    create_backup(create_directory(tmp_path / "other"), path)
    cases = [(path.read_bytes(), "another run"), (b"", "not a Fedwarden backup")]
    cases += [(content[: generator.randrange(len(content))], "truncated") for _ in range(20)]
    with zipfile.ZipFile(archive) as source:
        members = {name: source.read(name) for name in source.namelist()}
    for data in members.values():
        corrupted = bytearray(content)
        corrupted[content.index(data) + generator.randrange(len(data))] ^= 1
        cases.append((corrupted, "corrupted"))
    for changes, message in (
        ({"model.py": b"another file with a valid CRC"}, "does not match its digest"),
        ({INDEX_NAME: b'{"format": 99}'}, "Upgrade Fedwarden"),
        ({INDEX_NAME: members[INDEX_NAME].replace(b"model.py", b"../model.py")}, "not a Fed"),
    ):
        with zipfile.ZipFile(path, "w") as target:
            for name, data in (members | changes).items():
                target.writestr(name, data)
        cases.append((path.read_bytes(), message))

    expected = read_tree(directory.root)
    for data, message in cases:
        path.write_bytes(data)
        with pytest.raises(FedwardenError, match=message):
            restore_backup(path, directory)
        assert read_tree(directory.root) == expected


def test_a_failed_backup_leaves_the_destination_unchanged(directory, archive):
    with pytest.raises(FedwardenError, match="is not a backup"):
        create_backup(directory, directory.settings_file)
    with pytest.raises(FedwardenError, match="inside the state"):
        create_backup(directory, directory.state / "run.backup")
    expected = archive.read_bytes()
    directory.get_update_path(2, "a").write_bytes(b"corrupted")
    with pytest.raises(FedwardenError, match=r"a\.safetensors is corrupted"):
        create_backup(directory, archive)
    assert archive.read_bytes() == expected


def test_a_corrupted_model_of_an_old_round_is_omitted_with_a_warning(directory, archive):
    path = directory.get_model_path(run_rounds(directory.root, 2))
    run_rounds(directory.root, 3)
    path.write_bytes(b"corrupted")
    index, (warning,) = create_backup(directory, archive)
    assert path.name in warning
    assert f"state/models/{path.name}" not in index.digests


def test_later_access_decisions_survive_a_restore(directory, tmp_path):
    token = decode_token(
        open_backend(directory.root).create_invitations(["late"], "client", 600)[0]
    )
    apply_action(directory, "ban", "c")
    create_backup(directory, tmp_path / "old.backup")
    apply_action(directory, "revoke", "a")
    apply_action(directory, "ban", "b", reason="audit", seconds=3600)
    apply_action(directory, "unban", "c")
    apply_action(directory, "pause")
    with closing(directory.open_journal()) as journal:
        redeem_invitation(journal, token.secret, "key-late")
        last_event_id = journal.events.select_newest(1)[0].id
    expected = read_clients(directory)
    create_backup(directory, tmp_path / "new.backup")

    for expected_count in (5, 5):  # the second restore reads the journal that the first one made
        result = restore_backup(tmp_path / "old.backup", directory)
        assert (result.carried_decision_count, result.warnings) == (expected_count, [])
        assert read_clients(directory) == expected
    with closing(directory.open_journal()) as journal:
        assert journal.notes.paused.get()
        assert journal.events.select_first("name = 'run.restored'").id > last_event_id
        assert (
            journal.events.select_first("name = 'client.banned' AND client = 'b'").id
            > last_event_id
        )
        with pytest.raises(FedwardenError, match="already been used"):
            redeem_invitation(journal, token.secret, "another-key")

    # A standby's journal is older than the backup, so it must not override it.
    standby = RunDirectory(tmp_path / "standby")
    restore_backup(tmp_path / "old.backup", standby)
    assert restore_backup(tmp_path / "new.backup", standby).carried_decision_count == 0
    assert read_clients(standby) == expected


def test_what_a_restore_undoes_is_reported(directory, archive):
    apply_action(directory, "rollback", round=0)
    with closing(directory.open_journal()) as journal:
        journal.clients.put(journal.get_clients_by_name()["b"].replace(policy_standing="banned"))
    with directory.settings_file.open("a") as file:
        file.write("# edited\n")
    result = restore_backup(archive, directory)
    for warning, expected in zip(result.warnings, ("rollback", "banned b,", ".toml"), strict=True):
        assert expected in warning
    assert "# edited" in (result.replaced_directory / "fedwarden.toml").read_text()


def test_a_restore_replaces_a_corrupted_journal_and_key(directory, archive):
    for path in (directory.journal_file, directory.authority_file):
        path.write_bytes(b"corrupted" * 100)
    result = restore_backup(archive, directory)
    assert "no readable journal" in result.warnings[0]
    assert read_round_number(directory) == 2


def test_a_restore_that_stops_at_any_rename_can_be_repeated(
    directory, archive, tmp_path, monkeypatch
):
    run_rounds(directory.root, 4)
    apply_action(directory, "revoke", "a")
    replace_path = Path.replace
    for allowed_count in itertools.count():
        target = RunDirectory(shutil.copytree(directory.root, tmp_path / f"copy-{allowed_count}"))
        calls = itertools.count()

        def replace_or_stop(source, destination, calls=calls, allowed_count=allowed_count):
            if next(calls) == allowed_count:
                raise KeyboardInterrupt
            return replace_path(source, destination)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_stop)
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a kill runs no clean-up
            try:
                restore_backup(archive, target)
                break
            except KeyboardInterrupt:
                pass
        if target.exists:
            assert read_round_number(target) in (2, 4)
        else:
            with pytest.raises(FedwardenError, match="was interrupted"):
                target.require_run()
        restore_backup(archive, target)
        assert read_round_number(target) == 2
        assert read_clients(target)["a"].revoked
        replaced = [RunDirectory(root) for root in target.root.glob("replaced-2*")]
        assert 4 in map(read_round_number, replaced)
        assert all(previous.settings_file.exists() for previous in replaced)
    assert allowed_count == 9


def test_memory_does_not_grow_with_the_model(tmp_path):
    directory = create_directory(tmp_path / "run", torch.nn.Linear(2048, 1024))  # 8 MiB
    tracemalloc.start()
    try:
        create_backup(directory, tmp_path / "run.backup")
        restore_backup(tmp_path / "run.backup", RunDirectory(tmp_path / "copy"))
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
