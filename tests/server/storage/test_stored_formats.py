"""A run that a release stored must open in every later one. Never regenerate these fixtures.

`format-1` was stopped with round 4 closed and not yet analysed. Its authority's key is left out.

`format-1-mid-round` was killed with a write-ahead log on disk, round 5 not yet analysed, and three
of seven updates of round 6 in. mallory is banned, and its update of round 2 was retracted in round
4. newcomer is a suspect, d is vouched for, retired is revoked, admin is a remote operator, and
pending has an unused token. Its CA key and client keys were made for these tests and protect
nothing. Certificates and the token last until the end of 2045.

`format-2` was stopped with round 6 closed, fitted and not yet analysed. mallory is banned, its
update of round 2 is retracted, and the sites have reported metrics. Its CA key protects nothing.
"""

import json
import shutil
import sqlite3
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file

from fedwarden_client import connect, join
from fedwarden_common.credentials import Credentials
from fedwarden_common.errors import FedwardenError
from fedwarden_common.exports import contract_of
from fedwarden_common.tokens import decode_token, encode_token
from fedwarden_lab.ports import find_free_ports
from fedwarden_server.analysis.job_runner import JobRunner
from fedwarden_server.backup.restoration import restore_backup
from fedwarden_server.backup.snapshot import create_backup
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.engine.round_engine import RoundEngine
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.queries.history import get_run_history
from fedwarden_server.storage.directory import RunDirectory
from support.harness import TIMEOUT_SECONDS, invoke_cli, run_cli

FIXTURES = Path(__file__).parents[2] / "fixtures"
TABLE_KEYS = {
    "clients": ("name",),
    "invitations": ("secret_hash",),
    "rounds": ("number",),
    "answers": ("round", "client"),
    "findings": ("round", "client", "detector"),
    "events": ("id",),
    "site_evaluations": ("round", "client"),  # since format 2
}
JSON_COLUMNS = {"policy_memory", "details", "fields", "value", "metrics", "output_bias"}


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "run")


def test_format_1_can_be_read(root):
    status = json.loads(run_cli("status", "--json", "-d", root).stdout)
    assert status["round"] == 4
    assert [c["name"] for c in status["clients"] if c["standing"] == "banned"] == ["mallory"]
    assert "a known site" in run_cli("explain", "d", "-d", root).stdout
    run_cli("export", root / "now.safetensors", "-d", root)
    np.testing.assert_equal(*(load_file(root / f"{n}.safetensors") for n in ("now", "round-3")))


def test_format_1_keeps_its_accuracy_history(root):
    directory = RunDirectory(root)
    with closing(directory.open_journal()) as journal:
        rounds, history = journal.rounds.get_range(1, 3), get_run_history(directory, journal)
    assert [r.metrics for r in rounds] == [{"accuracy": r.accuracy, "loss": r.loss} for r in rounds]
    assert [series.name for series in history.metrics] == ["accuracy", "loss"]
    assert history.metrics[0].values == [round_.accuracy for round_ in rounds]


def test_format_1_scores_of_unanalysed_updates_are_not_clean(root):
    with closing(sqlite3.connect(RunDirectory(root).journal_file)) as database, database:
        database.execute(
            "UPDATE findings SET score = 0, details = ? WHERE round = 2 AND client = 'a'",
            ['{"signals": {}}'],
        )
    history = open_backend(root).run_query(Query(topic="explain", client="a"))
    assert [row["outcome"] for row in history["rounds"]] == ["clean", "not analysed", "clean", None]


def resume_engine(root):
    """Returns the engine of the run in `root`, after it has finished the closed rounds."""
    engine = RoundEngine(RunDirectory(root))
    engine.check_storage()
    runner = JobRunner(engine.directory)
    engine.fit_step = runner.fit_step
    engine.run_pending_jobs(runner.run)
    return engine, runner


def test_format_1_resumes(root):
    engine, _ = resume_engine(root)
    assert engine.journal.get_round(4).accuracy > 0.9
    assert engine.open_round(engine.get_selected_clients(4)).number == 5


def test_format_2_resumes_with_its_fit_its_ban_and_its_site_evaluations(tmp_path):
    root = shutil.copytree(FIXTURES / "format-2", tmp_path / "run")
    status = open_backend(root).run_query(Query(topic="status"))
    assert [c["name"] for c in status["clients"] if c["standing"] == "banned"] == ["mallory"]
    assert status["site_evaluation"]["pooled"]["accuracy"] > 0.9

    engine, runner = resume_engine(root)
    names, model = engine.get_selected_clients(6), torch.nn.Linear(3, 3)
    base = engine.directory.get_model_path(engine.open_round(names).base)
    for name in names:
        model.load_state_dict(safetensors.torch.load_file(base))
        train_client(name, model, step_count=40 if name == "mallory" else 4)
        safetensors.torch.save_file(model.state_dict(), tmp_path / "update")
        engine.submit_update(name, 7, tmp_path / "update", 90)
    engine.close_round(7)
    engine.run_pending_jobs(runner.run)

    with closing(engine.journal) as journal:
        for round_ in journal.rounds.get_range(6, 7):
            assert round_.accuracy > 0.9
            used = [
                row for row in journal.participations.get_by_round(round_.number) if row.cleared
            ]
            assert [row.client for row in used] == ["a", "b", "c", "d"]
            assert all(row.fitted_weight is not None for row in used)
        assert journal.get_clients_by_name()["mallory"].standing == "banned"


def test_a_newer_format_is_rejected(root):
    with closing(sqlite3.connect(RunDirectory(root).journal_file)) as journal:
        journal.execute("PRAGMA user_version = 99")
    assert "Upgrade Fedwarden" in run_cli("status", "-d", root, check=False).stderr


@pytest.fixture
def mid_round(tmp_path):
    return shutil.copytree(FIXTURES / "format-1-mid-round", tmp_path / "mid-round")


def read_raw_tables(run_root, journal_format, scratch_directory):
    """Reads a copy of a journal of `journal_format` with SQLite alone."""
    state = shutil.copytree(run_root / "state", scratch_directory / "raw-state")
    with closing(sqlite3.connect(state / "journal.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (journal_format,)
        stored_tables = {name for (name,) in database.execute("SELECT name FROM sqlite_schema")}
        database.row_factory = sqlite3.Row
        return {
            table: [
                {k: json.loads(v) if v and k in JSON_COLUMNS else v for k, v in dict(row).items()}
                for row in database.execute(f"SELECT * FROM {table}")
            ]
            for table in (*TABLE_KEYS, "notes")
            if table in stored_tables
        }


@pytest.mark.parametrize(
    ("name", "journal_format", "through_backup"),
    [
        ("format-1", 1, False),
        ("format-1-mid-round/coordinator", 1, False),
        ("format-1-mid-round/coordinator", 1, True),
        ("format-2", 2, False),
        ("format-2", 2, True),
    ],
)
def test_every_row_and_model_is_preserved(name, journal_format, through_backup, tmp_path):
    directory = RunDirectory(shutil.copytree(FIXTURES / name, tmp_path / "run"))
    tables = defaultdict(list, read_raw_tables(FIXTURES / name, journal_format, tmp_path))
    if through_backup:
        create_backup(directory, tmp_path / "run.backup")
        directory = RunDirectory(tmp_path / "restored")
        restore_backup(tmp_path / "run.backup", directory)
    with closing(directory.open_journal()) as journal:
        for table, key_columns in TABLE_KEYS.items():
            rows = getattr(journal, {"answers": "participations"}.get(table, table)).get_all()
            rows_by_key = {tuple(getattr(row, c) for c in key_columns): row for row in rows}
            assert table == "events" or len(rows) == len(tables[table])
            for expected in tables[table]:
                row = rows_by_key[tuple(expected[column] for column in key_columns)]
                assert {column: getattr(row, column) for column in expected} == expected
        for note in tables["notes"]:
            assert journal.notes.get_note(note["key"], None).get() == note["value"]

    assert all(tables[table] for table in ("clients", "rounds", "answers", "findings"))
    assert bool(tables["site_evaluations"]) == (journal_format > 1)
    for round_ in filter(lambda row: row["vetted"], tables["rounds"]):
        open_backend(directory.root).export_model(round_["number"], tmp_path / "export.safetensors")
        stored = FIXTURES / name / f"state/models/{round_['vetted']}.safetensors"
        np.testing.assert_equal(load_file(tmp_path / "export.safetensors"), load_file(stored))


def test_an_export_and_a_recording_of_format_1_open(mid_round):
    export = mid_round / "round-4.safetensors"
    assert contract_of(export) == RunDirectory(mid_round / "coordinator").manifest.contract
    result = json.loads(invoke_cli("simulate", "--replay", mid_round / "recording", "--json"))
    assert result["poisoned"] == {"c01": [1, 2]}
    assert sum(result["flags"].values()) == 10  # 5 clients in 2 rounds


def train_client(name, model, step_count=4):
    """Trains `model` on the fixtures' three clusters, whose labels mallory shifts."""
    generator = torch.Generator().manual_seed(sum(name.encode()))
    labels = torch.arange(90) % 3
    inputs = 2 * torch.eye(3)[labels] + 0.6 * torch.randn(90, 3, generator=generator)
    if name == "mallory":
        labels = (labels + 1) % 3
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(step_count):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def train_until_finished(client_directory):
    """Returns the accepted rounds and the final model of the client in `client_directory`."""
    model, accepted_rounds = torch.nn.Linear(3, 3), []
    with connect(client_directory) as federation:
        for round_ in federation.rounds(model):
            train_client(client_directory.name, model)
            if round_.submit(samples=90).accepted:
                accepted_rounds.append(round_.number)
    return accepted_rounds, {name: value.numpy() for name, value in model.state_dict().items()}


def test_a_run_stopped_mid_round_finishes_with_the_old_keys(mid_round, new_run):
    run, clients = new_run(), mid_round / "clients"
    run.directory = RunDirectory(mid_round / "coordinator")
    run.root = run.directory.root
    # The stored port may be in use. The grace period lets the suspects answer on a loaded machine.
    token, port = decode_token((mid_round / "pending.token").read_text()), find_free_ports()
    settings = run.directory.settings_file.read_text()
    settings = settings.replace(f"port = {token.port}", f"port = {port}")
    run.directory.settings_file.write_text(
        settings.replace("grace_seconds = 2", f"grace_seconds = {TIMEOUT_SECONDS}")
    )
    token.port = port
    for root in clients.iterdir():
        Credentials(root).coordinator_config.model_copy(update={"port": port}).save(root)
    run.serve()

    with pytest.raises(FedwardenError, match="was revoked"):
        connect(clients / "retired")
    assert join(encode_token(token), clients / "pending") == "pending"
    status = json.loads(run_cli("status", "--json", "-d", clients / "admin").stdout)
    assert status["round"] == 6
    expected_rounds = {name: [7] for name in ("a", "b", "mallory")}
    expected_rounds |= {name: [6, 7] for name in ("c", "d", "e", "newcomer")}
    with ThreadPoolExecutor(len(expected_rounds)) as pool:
        results = list(pool.map(train_until_finished, (clients / name for name in expected_rounds)))
    run.finish()

    assert [rounds for rounds, _ in results] == list(expected_rounds.values())
    for _, weights in results:
        np.testing.assert_equal(weights, run.export_model())
    with run.open_journal() as journal:
        assert journal.get_round(7).accuracy > 0.9
        assert len(journal.findings.select("round = 5")) == 7
        assert journal.participations.select_first("round = 6 AND client = 'a'").cleared
        assert not journal.participations.select("client = 'mallory' AND round > 2 AND cleared")
        clients_by_name = journal.get_clients_by_name()
    assert (clients_by_name["mallory"].standing, clients_by_name["d"].override) == (
        "banned",
        "trusted",
    )
