import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from fedwarden_common.data.contract import DataContract
from fedwarden_server.cli import formatting
from fedwarden_server.cli.backend import open_backend
from fedwarden_server.queries.dispatch import Query
from fedwarden_server.queries.results import RunReport, RunStatus
from support.harness import FEDWARDEN_COMMAND, run_cli, wait_until


@pytest.fixture
def stopped_run(new_run, write_history):
    contract = DataContract(classes=("cat", "dog", "owl"))
    run = new_run(run={"rounds": 9}, defence={"detector": "median"}, contract=contract)
    write_history(run, ["mallory", "a", "b"], 4)
    return run


def test_status_lists_banned_clients_first_and_suggests_a_command(stopped_run):
    assert run_cli("status", cwd=stopped_run.root).stdout == (
        "Round    4 of 9, not running. `fedwarden serve` runs it.\n"
        "Model    model.py:build: verified at round 4, accuracy 82.5%, loss 0.175\n"
        "Defence  detector median\n"
        "Clients  2 trusted, 1 banned\n"
        "\n"
        "CLIENT   STANDING  LINK    SCORE  LIMIT  REASON\n"
        "mallory  banned    no key  9      4      odd size\n"
        "b        trusted   no key  1      4\n"
        "a        trusted   no key  0.5    4\n"
        "\n"
        "`fedwarden explain mallory` shows the evidence.\n"
    )


def test_typed_results_keep_the_public_json_keys(stopped_run):
    def run_query(topic):
        result = open_backend(stopped_run.root).run_query(Query(topic=topic, client="mallory"))
        return json.loads(json.dumps(result))

    report, history = run_query("report"), run_query("explain")
    assert RunReport.model_validate(report).status.clients[-1].ban_threshold == 8
    status, (*_, column) = report["status"], report["grid"]
    standing_keys = "name standing reason joined by_operator until outlook evidence ban_at"
    standing_keys += " invited ban_round ban_time retracted reinstated"
    for value, expected_keys in (
        (report, "status course grid closeups created_at"),
        (
            status,
            "model round rounds running paused finished waiting concerns vetted_round detector "
            "defence last_event last_done standings clients primary_metric best final_round "
            "export_advice stopped_early site_evaluation site_training invited responsive",
        ),
        (
            status["last_done"],
            "round seconds accuracy loss closed_at fates flagged metrics unanalysed",
        ),
        (status["clients"][0], f"{standing_keys} connected score threshold privacy offline"),
        (
            report["course"],
            "quality metrics marks events classes detector most_rounds retraction_window",
        ),
        (column, "round seconds cells"),
        (
            history,
            f"{standing_keys} detector rounds classes closeup history evaluations training",
        ),
        (
            history["rounds"][0],
            "round standing fate retracted_in score threshold flagged reason peers "
            "weight sample_weight outcome",
        ),
        (
            history["closeup"],
            "flagged threshold reason round client signals class_accuracy peer_accuracy "
            "weight sample_weight",
        ),
    ):
        assert list(value) == expected_keys.split()
    assert ["mallory", "banned", "left out", 9, 4, 1, "flagged", None] in column["cells"]


def test_a_suggested_command_works_when_pasted_into_the_same_shell(stopped_run):
    parent_directory = stopped_run.root.parent
    (parent_directory / "my $run").symlink_to(stopped_run.root)
    hint = run_cli("status", "-d", "my $run", cwd=parent_directory).stdout.split("`")[-2]
    assert hint == "fedwarden explain -d 'my $run' mallory"
    assert "Standing   banned" in run_cli(*shlex.split(hint)[1:], cwd=parent_directory).stdout

    environment = os.environ | {"FEDWARDEN_DIR": str(stopped_run.root)}
    assert "`fedwarden explain mallory`" in run_cli("status", env=environment).stdout


def test_a_command_quoted_in_a_reason_is_shown_as_typed(stopped_run):
    reason = "it ran `fedwarden export x`"
    run_cli("ban", "a", "--reason", reason, "-d", stopped_run.root)
    for command in (["status"], ["explain", "a"], ["events"]):
        output = run_cli(*command, "-d", stopped_run.root).stdout
        assert reason in output
        assert "export -d" not in output


def test_explain_gives_the_evidence_the_retractions_and_the_recovery_condition(stopped_run):
    with stopped_run.open_journal() as journal:
        (ban,) = journal.events.get_by_name("client.banned")
        journal.events.put(ban.replace(time=1_800_000_000))
    options = {"cwd": stopped_run.root, "env": os.environ | {"TZ": "UTC"}}
    assert run_cli("explain", "mallory", "-n", 3, **options).stdout == (
        "Client     mallory\n"
        "Standing   banned\n"
        "Since      round 3, 2027-01-15 08:00:00 UTC\n"
        "Why        odd size\n"
        "Evidence   12.5, ban at 8\n"
        "Retracted  its updates of round 3\n"
        "Next       What restores trust: 3 more clean updates. `fedwarden unban mallory` clears "
        "its record now, and `fedwarden vouch mallory` trusts it whatever is found.\n"
        "\n"
        "ROUND  STANDING  UPDATE     WEIGHT  SCORE  LIMIT  PEERS' MEDIAN  PEERS' TOP  OUTCOME  "
        "FINDING\n"
        "2      trusted   used       0.25    0      4      0.75           1           clean\n"
        "3      trusted   retracted  -       9      4      0.75           1           flagged  "
        "odd size\n"
        "4      banned    left out   -       9      4      0.75           1           flagged  "
        "odd size\n"
        "\n"
        "SIGNAL IN ROUND 4  STRENGTH\n"
        "size               9\n"
        "direction          1\n"
        "\n"
        "CLASS IN ROUND 4  ACCURACY  PEERS' MEDIAN\n"
        "dog               10%       80%\n"
        "cat               90%       90%\n"
        "\n"
        "ROUND  EVENT\n"
        "3      mallory is now banned: odd size\n"
    )


def test_a_long_client_list_is_truncated_without_all(new_run, write_history):
    run = new_run(run={"rounds": 9}, defence={"detector": "median"})
    write_history(run, ["zed", *(f"c{n}" for n in range(99))], 3)
    status = RunStatus.model_validate(open_backend(run.root).run_query(Query(topic="status")))
    truncated, complete = (
        list(formatting.format_status(status, Path(), show_all=show_all))
        for show_all in (False, True)
    )
    assert truncated[6].startswith("zed")
    assert "and 75 more: --all lists them" in truncated
    assert len(complete) == len(truncated) + 74


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["--client", "mallory"], [("client.banned", 3)]),
        (["--round", 3], [("client.banned", 3), ("round.done", 3)]),
        (["--client", "a", "--round", 5], [("round.missed", 5)]),
        (["--warnings", "-n", 1], [("round.missed", 5)]),
    ],
)
def test_events_can_be_filtered(stopped_run, filters, expected):
    with stopped_run.open_journal() as journal:
        journal.record_event("warning", "round.missed", "", round=5, clients=["a", "b"])
        journal.record_event("debug", "round.closed", "", round=5)
    events = json.loads(run_cli("events", *filters, "--json", "-d", stopped_run.root).stdout)
    assert [(event["name"], event["round"]) for event in events] == expected


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["explain", "malory"], "Did you mean 'mallory'?"),
        (["events", "--client", "\udcff"], "there is no client"),
        (["ban", "a", "--for", "soon"], "not a duration"),
        (["report", "fedwarden.toml"], "name it fedwarden.html"),
    ],
)
def test_invalid_input_gets_a_specific_error(stopped_run, arguments, expected_message):
    result = run_cli(*arguments, "-d", stopped_run.root, check=False)
    assert result.returncode != 0
    assert expected_message in result.stderr


def test_follow_and_watch_print_changes_locally_and_over_grpc(new_run):
    run = new_run(run={"rounds": 1}).serve()
    remote = run.enrol_client("far", "operator")
    events_file, status_file = run.work_directory / "feed", run.work_directory / "board"
    buffered = {"PYTHONUNBUFFERED": ""}
    run.spawn([*FEDWARDEN_COMMAND, "events", "-f", "--json", "-d", remote], events_file, buffered)
    watcher = run.spawn(
        [*FEDWARDEN_COMMAND, "status", "--watch", "-d", run.root], status_file, buffered
    )
    a, b = run.connect_clients("a", "b")
    wait_until(lambda: "2 connected" in status_file.read_text() and events_file.read_text())
    run_cli("ban", "b", "--reason", "bad \udcff disk", "-d", remote)
    wait_until(lambda: "by an operator: bad \\udcff disk" in status_file.read_text())
    wait_until(lambda: "operator.ban" in events_file.read_text())
    followed = [json.loads(line) for line in events_file.read_text().splitlines()]
    assert len({event["id"] for event in followed}) == len(followed)
    assert followed[-1]["fields"]["by"] == "far"
    for topic in ("explain", "report"):
        query = Query(topic=topic, client="b")
        assert (
            open_backend(remote).run_query(query).keys()
            == open_backend(run.root).run_query(query).keys()
        )
    for peer in (a, b):
        peer.submit_update(1)
    assert watcher.wait(60) == 0
    assert "1 of 1, complete" in status_file.read_text()


@pytest.mark.parametrize("arguments", [["status"], ["pause"], ["report", "r.html"]])
def test_the_operators_commands_import_no_slow_library(stopped_run, arguments):
    result = subprocess.run(
        [*FEDWARDEN_COMMAND, *arguments, "-d", stopped_run.root],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        cwd=stopped_run.work_directory,
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sqlite3" in imported_modules
    assert not imported_modules & {
        "torch",
        "numpy",
        "grpc",
        "cryptography",
        "rich",
        "prometheus_client",
    }
    assert not imported_modules & {"starlette", "uvicorn", "httpx", "tomlkit"}
