import json
import os
import pty
import re
import subprocess
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from fedwarden_common.log import format_line
from fedwarden_common.tokens import decode_token
from support.harness import FEDWARDEN_COMMAND, run_cli, wait_until

HOSTILE = "x\n2030-01-01 00:00:00 info    client.unbanned forged\r\x1b[2J\x9b1A\u202e\u2028"
# These depend on the scheduler and the machine.
UNORDERED = re.compile(r"client\.(connected|offline)|round\.waiting|analysis\.behind|disk\.filling")

BAN_AND_UNBAN = """\
info    run.started          model.py:build for 4 rounds; listening on 127.0.0.1:PORT as 127.0.0.1
info    defence.in_force     detector median, policy majority, clipping off, retraction off, \
rule fedavg, lag 1
info    defence.blind_spot   median: it assumes that all clients hold the same kind of data
info    web.listening        dashboard at http://127.0.0.1:PORT/, metrics at \
http://127.0.0.1:PORT/metrics
warning client.banned        mallory is now banned: departs from the others' median by 8 on \
average over 1 of 1 updates (threshold 1); 1 of 1 intervals flagged
info    round.done           round 1 of 4: 4 of 4 updates used, 1 flagged (T s)
info    round.done           round 2 of 4: 3 of 4 updates used (T s)
info    client.unbanned      mallory is unbanned and now trusted: departs from the others' median \
by 0 on average over 1 of 1 updates (threshold 1); 1 of 3 intervals flagged
info    round.done           round 3 of 4: 3 of 4 updates used (T s)
info    round.done           round 4 of 4: 4 of 4 updates used (T s)
info    run.finished         the run is complete. `fedwarden export -d DIR` saves the model.
"""


def normalize_log(text):
    lines = [line[20:] for line in text.splitlines(keepends=True) if not UNORDERED.search(line)]
    return re.sub(
        r"(?<=127\.0\.0\.1:)\d+", "PORT", re.sub(r"\([\d.]+ s\)", "(T s)", "".join(lines))
    )


def test_the_log_of_a_ban_and_an_unban(poisoned_run):
    run = poisoned_run()
    run.process = run.spawn([*FEDWARDEN_COMMAND, "serve", "-d", run.root], run.log_file)
    wait_until(lambda: "web.listening" in run.log_file.read_text())
    run.connect_all()
    for round_number, change in enumerate((8.125, 0.125, 0.125, 0.125), 1):
        run.submit_updates(round_number, change)
    run.finish()
    assert normalize_log(run.log_file.read_text()).replace(str(run.root), "DIR") == BAN_AND_UNBAN
    # The journal holds the same events afterwards.
    assert normalize_log(run_cli("events", "-d", run.root).stdout) in BAN_AND_UNBAN
    assert len(run_cli("events", "-d", run.root).stdout.splitlines()) == 6


def test_the_json_log_of_an_operators_ban_and_unban(new_run):
    run = new_run(run={"rounds": 2, "grace_seconds": 100}).serve()
    a, b = run.connect_clients("a", "b")
    a.wait_for_assignment(1)
    run_cli("ban", "b", "--reason", "stolen", "-d", run.root, env=os.environ | {"LOGNAME": "op"})
    for peer in (a, b):
        peer.submit_update(1)
    wait_until(lambda: run.read_log("round.done"))
    run_cli("unban", "b", "-d", run.root, env=os.environ | {"LOGNAME": "op"})
    for peer in (a, b):
        peer.submit_update(2)
    run.finish()
    keys = ("level", "event", "round", "client", "by", "reason", "used")
    entries = [
        e for e in run.read_log() if e["level"] != "debug" and not UNORDERED.match(e["event"])
    ]
    assert [tuple(entry[key] for key in keys if key in entry) for entry in entries] == [
        ("info", "run.started"),
        ("info", "defence.in_force"),
        ("info", "web.listening"),
        ("warning", "client.banned", 1, "b", "op", "stolen"),
        ("info", "operator.ban", 1, "b", "op", "stolen"),
        ("info", "round.done", 1, 1),
        ("info", "client.unbanned", 2, "b", "op", "decided by op"),
        ("info", "operator.unban", 2, "b", "op", ""),
        ("info", "round.done", 2, 2),
        ("info", "run.finished", 2),
    ]
    assert all(json.loads(line) for line in run.log_file.read_text().splitlines())


@given(st.text())
def test_no_text_can_forge_a_line_or_move_the_cursor(text):
    assert format_line(0, "info", "event", text + HOSTILE, color=False).isprintable()


def run_in_terminal(*arguments, **env):
    master_fd, slave_fd = pty.openpty()
    child = subprocess.Popen(
        [*FEDWARDEN_COMMAND, *arguments], stdout=slave_fd, env=os.environ | env
    )
    os.close(slave_fd)
    with os.fdopen(master_fd, "rb", buffering=0) as terminal:
        output = b""
        with suppress(OSError):  # EIO, once the child has closed the terminal
            while chunk := terminal.read(1 << 16):
                output += chunk
    assert child.wait() == 0
    return output.decode()


def test_colour_is_for_terminals_and_hostile_text_stays_text(new_run, write_history):
    run = new_run(run={"rounds": 9}, defence={"detector": "median"})
    write_history(run, ["a", "b"], 4, reason=HOSTILE, signal=HOSTILE)
    for command in (["events"], ["status"], ["explain", "a"]):
        output = run_in_terminal(*command, "-d", run.root, NO_COLOR="")
        plain = re.sub(r"\x1b\[\d+m", "", output)
        assert plain != output
        assert r"x\n2030-01-01" in plain
        assert all(line.isprintable() for line in plain.split("\r\n"))
    assert "\x1b" not in run_cli("status", "-d", run.root).stdout
    assert "\x1b" not in run_in_terminal("status", "-d", run.root, NO_COLOR="1")


def test_on_a_terminal_each_token_has_its_name(new_run, capfd):
    tokens = run_in_terminal("invite", "-d", new_run().root, "north", "south").split()
    assert capfd.readouterr().err.split() == ["north:", "south:"]
    assert len({decode_token(token).secret for token in tokens}) == 2
