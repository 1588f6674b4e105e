"""Runs through a proxy that delays, throttles, resets and blackholes connections."""

import itertools
import random

import pytest

from fedwarden_common import channel
from support.fault_injection import override_options, start_coordinator
from support.harness import TIMEOUT_SECONDS
from support.scripted_clients import (
    CLIENT_NAMES,
    assert_no_data_loss,
    build_linear_model,
    read_history,
)
from support.tcp_proxy import LinkConditions, TcpProxy

HONEST_NAMES = CLIENT_NAMES[:5]


@pytest.fixture
def start_proxy():
    proxies = []

    def start(run, create_conditions):
        proxies.append(TcpProxy(run.port, create_conditions))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


def shorten_keepalive(monkeypatch):
    """Detects a dead connection in 4 s instead of 80. Returns the coordinator's limits."""
    pings = {
        "grpc.keepalive_time_ms": 1000,
        "grpc.keepalive_timeout_ms": 3000,
        "grpc.http2.ping_timeout_ms": 3000,
    }
    monkeypatch.setattr(
        channel, "_CLIENT_OPTIONS", override_options(channel._CLIENT_OPTIONS, pings)
    )
    keepalive_options = tuple(override_options(channel.KEEPALIVE_OPTIONS, pings))
    return {"keepalive_options": keepalive_options, "min_ping_interval_seconds": 0.1}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("rounds", "real_pings"),
    [
        (4, False),
        pytest.param(60, False, marks=pytest.mark.soak),
        pytest.param(3, True, marks=pytest.mark.soak),
    ],
)
def test_network_faults_do_not_change_the_result(
    new_run, start_clients, start_proxy, monkeypatch, rounds, real_pings
):
    input_size, histories, proxies = 3000, [], []  # a model of 96 kB
    limits = {} if real_pings else shorten_keepalive(monkeypatch)

    def create_link_model(name):
        rng, connection_indices = random.Random(name), itertools.count(HONEST_NAMES.index(name))
        return lambda: LinkConditions(
            delay=rng.choice([0, 0.005, 0.03]),
            rate=rng.choice([3e5, 1e6, 1e9]),
            byte_limit=rng.randrange(10_000, 400_000),
            blackhole=next(connection_indices) % 5 == 0,
        )

    for is_faulty in (False, True):
        run = new_run(
            model=build_linear_model(input_size),
            defence={"detector": "warden"},
            run={"rounds": rounds, "min_clients": len(HONEST_NAMES)},
        )
        start_coordinator(run, **limits)
        directories = [run.enrol_client(name) for name in HONEST_NAMES]
        if is_faulty:
            proxies = [start_proxy(run, create_link_model(name)) for name in HONEST_NAMES]
            directories = [
                proxy.redirect_client(directory)
                for proxy, directory in zip(proxies, directories, strict=True)
            ]
        clients = start_clients(directories, input_size=input_size)
        assert run.process.wait(3000) == 0
        assert_no_data_loss(run, clients)
        histories.append(read_history(run))

    reset_count, blackhole_count = (
        sum(r.reset_count for r in proxies),
        sum(r.blackhole_count for r in proxies),
    )
    print(f"{rounds} rounds through {reset_count} resets and {blackhole_count} blackholes")
    assert reset_count
    assert blackhole_count
    assert histories[0] == histories[1]
    assert not histories[1]["decisions"]
    assert [row["cleared"] for row in histories[1]["participations"]] == [True] * 5 * rounds


def test_transfers_resume_on_a_link_that_never_carries_a_whole_model(
    new_run, start_clients, start_proxy
):
    input_size = 50_000
    size = 4 * 8 * input_size
    run = start_coordinator(
        new_run(model=build_linear_model(input_size), run={"rounds": 1, "min_clients": 1})
    )
    proxy = start_proxy(run, lambda: LinkConditions(rate=3e6, byte_limit=size / 4))
    clients = start_clients([proxy.redirect_client(run.enrol_client("a"))], input_size=input_size)
    assert run.process.wait(TIMEOUT_SECONDS) == 0
    assert_no_data_loss(run, clients)
    assert proxy.reset_count >= 12  # a model down, an update up, and the final model down


def test_the_coordinator_waits_for_a_slow_download_of_the_final_model(
    new_run, start_clients, start_proxy
):
    input_size = 10_000
    run = new_run(model=build_linear_model(input_size), run={"rounds": 1, "min_clients": 1})
    start_coordinator(run, drain_seconds=1)
    proxy = start_proxy(run, lambda: LinkConditions(rate=150_000))
    clients = start_clients([proxy.redirect_client(run.enrol_client("a"))], input_size=input_size)
    assert run.process.wait(TIMEOUT_SECONDS) == 0
    proxy.close()  # otherwise it would deliver its buffered data
    assert_no_data_loss(run, clients)
