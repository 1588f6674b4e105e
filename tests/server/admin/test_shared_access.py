"""Keys, tokens and bans across the runs of one enrolment."""

import shutil
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_client import AuthenticationError, connect, join
from fedwarden_common.errors import ConfigurationError, RunStateError, StorageError
from fedwarden_common.standing import Standing
from fedwarden_common.tokens import decode_token
from fedwarden_server import Run
from fedwarden_server.admin.actions import Action
from fedwarden_server.admin.shared_access import synchronize_access
from fedwarden_server.backup.restoration import restore_backup
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.identity.invitations import redeem_invitation
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.journal_file import read_access_rows
from support.harness import TIMEOUT_SECONDS, create_run_directory

FORMAT_1_RUN = Path(__file__).parents[2] / "fixtures/format-1-mid-round/coordinator"


def enrol_key(directory, name, key_id):
    (token,) = open_backend(directory.root).create_invitations([name], "client", 600)
    with closing(directory.open_journal()) as journal:
        redeem_invitation(journal, decode_token(token).secret, key_id)


def apply_verb(directory, verb, name, **fields):
    open_backend(directory.root).apply_action(Action(verb=verb, client=name, **fields))


def read_clients_at_start(directory):
    """Returns the identities as `serve` would start with them."""
    with closing(directory.open_journal()) as journal:
        synchronize_access(directory, journal)
        return {client.name: client for client in journal.clients.get_all()}


@pytest.fixture
def first(tmp_path):
    directory = create_run_directory(tmp_path / "runs/first")
    for name in "ab":
        enrol_key(directory, name, f"key-{name}")
    return directory


def create_sibling(source, name, **options):
    return create_run_directory(source.root.with_name(name), clients_from=source, **options)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from(["enrol", "revoke"])), max_size=6))
def test_every_run_ends_on_the_last_key_decision(tmp_path_factory, steps):
    runs = [create_run_directory(tmp_path_factory.mktemp("runs") / "first")]
    enrol_key(runs[0], "a", expected := "initial")
    for name in ("second", "third"):
        runs.append(create_sibling(runs[-1], name))
    for index, (run_index, verb) in enumerate(steps):
        if verb == "enrol":
            enrol_key(runs[run_index], "a", expected := f"key-{index}")
        else:
            apply_verb(runs[run_index], "revoke", "a")
            expected = None
    assert [read_clients_at_start(run)["a"].key_id for run in runs] == [expected] * 3


def test_a_revocation_outlives_its_run_and_a_move(first, tmp_path):
    second, third = create_sibling(first, "second"), create_sibling(first, "third")
    apply_verb(third, "revoke", "a")
    shutil.rmtree(third.root)
    unrelated = create_run_directory(third.root)
    (tmp_path / "runs").rename(tmp_path / "moved")
    first, second, unrelated = (
        RunDirectory(tmp_path / "moved" / run.root.name) for run in (first, second, unrelated)
    )
    apply_verb(first, "revoke", "b")
    assert [client.revoked for client in read_clients_at_start(second).values()] == [True, True]
    assert not read_clients_at_start(unrelated)
    second.enrolment_file.write_text("{")
    with pytest.raises(StorageError, match="Replace it with that of another run"):
        read_clients_at_start(second)


def test_a_restore_revives_no_key_and_keeps_the_runs_apart(first, tmp_path):
    create_backup(first, unlinked_backup := tmp_path / "unlinked.backup")
    second = create_sibling(first, "second")
    create_backup(first, linked_backup := tmp_path / "linked.backup")
    apply_verb(second, "revoke", "a")
    restore_backup(unlinked_backup, first)
    assert read_clients_at_start(first)["a"].revoked
    shutil.rmtree(first.root)
    apply_verb(second, "revoke", "b")
    restore_backup(linked_backup, first := RunDirectory(first.root))
    assert [client.key_id for client in read_clients_at_start(first).values()] == [None, None]
    with pytest.raises(RunStateError, match="backup of another run"):
        restore_backup(linked_backup, second)


def test_bans_carry_over_unless_they_are_lifted(first):
    def list_banned(directory):
        clients = read_clients_at_start(directory).values()
        return [client.name for client in clients if client.standing is Standing.BANNED]

    apply_verb(first, "ban", "a", reason="wrong labels")
    kept, lifted = create_sibling(first, "kept"), create_sibling(first, "lifted", lift_bans=True)
    assert list_banned(create_sibling(first, "later")) == ["a"]
    assert list_banned(create_sibling(lifted, "after-lifted")) == []
    assert (list_banned(first), list_banned(kept), list_banned(lifted)) == (["a"], ["a"], [])
    assert read_clients_at_start(kept)["a"].reason == "carried over from another run: wrong labels"

    apply_verb(first, "ban", "b", seconds=3600)
    assert list_banned(kept) == ["a", "b"]
    expires_at = read_clients_at_start(first)["b"].override_until
    assert read_clients_at_start(kept)["b"].override_until == expires_at
    apply_verb(kept, "unban", "b")
    assert list_banned(kept) == ["a"]


def test_a_format_1_run_is_a_source_and_is_not_migrated(tmp_path):
    source = RunDirectory(shutil.copytree(FORMAT_1_RUN, tmp_path / "first"))
    stored_bytes = source.journal_file.read_bytes()
    second = create_sibling(source, "second")
    clients, expected = read_clients_at_start(second), read_access_rows(source.journal_file, ())
    assert [(c.name, c.role, c.key_id, c.revoked) for c in clients.values()] == sorted(
        (c.name, c.role, c.key_id, c.revoked) for c in expected.clients
    )
    standings = {name: c.standing for name, c in clients.items() if c.standing != "trusted"}
    assert standings == {"mallory": "banned", "retired": "disconnected"}
    assert source.journal_file.read_bytes() == stored_bytes
    apply_verb(second, "revoke", "a")
    assert read_clients_at_start(source)["a"].revoked


def test_invalid_options_create_nothing(first, tmp_path):
    for options, expected in (
        ({"clients_from": tmp_path / "absent"}, "holds no run"),
        ({"clients_from": first.root, "settings": {"network": {"port": 9}}}, "Leave the port out"),
        ({"lift_bans": True}, "only with --clients-from"),
    ):
        with pytest.raises(ConfigurationError, match=expected):
            Run.create(tmp_path / "second", "mlp", **options)
    assert not (tmp_path / "second").exists()


def test_a_served_run_follows_a_revocation_in_another(new_run, tmp_path):
    first = new_run()
    token = first.invite("a")
    second = new_run(clients_from=first.directory).serve()
    join(token, tmp_path / "a")
    client = second.connect(tmp_path / "a")
    first.apply_action("revoke", "a")
    error = client.stream_errors.get(timeout=TIMEOUT_SECONDS)
    assert error.code() is grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(AuthenticationError, match="was revoked"):
        connect(tmp_path / "a")
    with pytest.raises(AuthenticationError, match="revoked"):
        join(token, tmp_path / "again")
