"""The state thread stays available while a model is built, and an outdated build is discarded."""

import numpy as np
import pytest

from fedwarden_server.storage.rows import RoundPhase
from support.fault_injection import BuildBreakpoint, start_coordinator
from support.harness import wait_until


@pytest.fixture
def block_build(new_run):
    """A function that plays round 1 until its model build in `phase` is blocked."""

    def play_until_blocked(phase, **defence):
        build = BuildBreakpoint(phase)
        run = start_coordinator(new_run(run={"min_clients": 3}, defence=defence), build)
        clients = run.connect_clients("a", "b", "mallory")
        base = clients[0].download_weights(1)
        for client, delta in zip(clients, (1, 3, 50), strict=True):
            client.submit_update(1, delta)
        wait_until(build.is_reached)
        return run, build, clients, base

    return play_until_blocked


def ban_during_build(run, client):
    """Asserts that the ban of `client` is committed and pushed, and returns round 1's row."""
    run.apply_action("ban", client.name)
    wait_until(lambda: client.standing == "banned")
    with run.open_journal() as journal:
        assert journal.get_client(client.name).standing == "banned"
        return journal.get_round(1)


def test_a_ban_during_aggregation_is_pushed_and_removes_the_update_from_the_model(block_build):
    run, build, (a, _, mallory), base = block_build(RoundPhase.OPEN, lag=1)
    assert ban_during_build(run, mallory).phase is RoundPhase.OPEN
    build.resume()
    provisional = a.download_weights(2)
    wait_until(lambda: run.read_log("round.done"))
    for model in (provisional, run.export_model(1)):
        for name, values in base.items():
            np.testing.assert_allclose(model[name], values + 2, rtol=1e-5)


def test_a_ban_during_verification_is_pushed(block_build):
    run, build, (a, _, mallory), _ = block_build(RoundPhase.DECIDED, lag=0)
    assert ban_during_build(run, mallory).phase is RoundPhase.DECIDED
    build.resume()
    a.wait_for_assignment(2)


def test_a_rollback_during_aggregation_discards_the_build(block_build):
    run, build, (a, *_), base = block_build(RoundPhase.OPEN, lag=1)
    run.apply_action("rollback", round=0)
    # Pruning may delete the inputs of an outdated build, which must not stop the coordinator.
    run.directory.get_update_path(1, "a").unlink(missing_ok=True)
    build.resume()
    np.testing.assert_equal(a.download_weights(2), base)
