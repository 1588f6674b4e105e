"""`fedwarden demo`."""

import shlex
import signal
import sys
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Annotated

import typer

from fedwarden_common.cli import JsonOption
from fedwarden_server.settings.schema import DEFAULT_DETECTOR

if TYPE_CHECKING:
    from fedwarden_lab.simulation.scenario import Scenario

CLIENT_COUNT = 8
ATTACK_STOP_ROUND = 5


def create_demo_scenario(detector: str, attack: str, rounds: int, seed: int) -> Scenario:
    """Return the demo scenario: one client attacks throughout, and one until ATTACK_STOP_ROUND."""
    from fedwarden_lab.simulation.scenario import Scenario

    return Scenario.create(
        clients=CLIENT_COUNT,
        rounds=rounds,
        seed=seed,
        attack=attack,
        attackers=2,
        stop=ATTACK_STOP_ROUND,
        diehards=1,
        detector=detector,
    )


def demo(
    detector: Annotated[
        str, typer.Option(help="warden, aadd1, aadd2, median or none.")
    ] = DEFAULT_DETECTOR,
    attack: Annotated[
        str, typer.Option(help="Any attack that is not omniscient, or none.")
    ] = "sign-flip:4",
    rounds: Annotated[int, typer.Option(help="Rounds to train.")] = 16,
    seed: Annotated[int, typer.Option(help="Random seed of the run.")] = 0,
    root: Annotated[
        Path | None,
        typer.Option("-d", "--dir", help="Keep the run and its logs here, not in a temporary one."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Train on handwritten digits with 8 client processes over TLS, two of them poisoners."""
    # These import torch, which --help should not wait for.
    from fedwarden_common.log import format_line, supports_color
    from fedwarden_lab.demo.live import LiveRun
    from fedwarden_lab.demo.processes import ProcessGroup
    from fedwarden_lab.experiments import console
    from fedwarden_server.storage.rows import EventRow

    scenario = create_demo_scenario(detector, attack, rounds, seed)
    root = (root or Path(mkdtemp(prefix="fedwarden-demo-"))).resolve()
    with ProcessGroup() as process_group:
        run = LiveRun(scenario, root, process_group)
        signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
        console.stderr_console.print(_format_introduction(scenario))
        with console.show_progress("rounds", rounds) as advance:

            def show_event(event: EventRow) -> None:
                fields = event.time, event.level, event.name, event.message
                console.show_line(format_line(*fields, color=supports_color(sys.stderr)))
                advance(event.name == "round.done")

            result = run.wait_for_result(show_event)
    console.show_result(result, as_json, directory=str(root), logs=str(run.logs))
    console.stderr_console.print(f"Each process's own log is in {run.logs}")
    for name in scenario.attacker_names[:1]:
        console.stderr_console.print(
            f"For the evidence: `fedwarden explain {name} -d {shlex.quote(str(root))}`"
        )


def _format_introduction(scenario: Scenario) -> str:
    descriptions = [
        f"{name} attacks in rounds {schedule.start} to {min(schedule.stop, scenario.rounds)}"
        for name in scenario.attacker_names
        for schedule in [scenario.get_schedule(name)]
    ]
    attack_summary = (
        f" With {scenario.attack}, {' and '.join(descriptions)}; the coordinator is not told."
    )
    summary = f"A coordinator and {CLIENT_COUNT} clients on loopback."
    return summary + attack_summary if descriptions else summary
