"""`fedwarden bench`."""

import typer

from fedwarden_lab.cli.bench_commands import bench_commands
from fedwarden_lab.cli.bench_converge import bench_converge
from fedwarden_lab.cli.bench_defence import bench_defence
from fedwarden_lab.cli.bench_speed import bench_detect, bench_fleet, bench_rounds
from fedwarden_lab.cli.bench_tasks import bench_tasks

bench = typer.Typer(no_args_is_help=True, help="Measure Fedwarden beside its peers.")
bench.command("defence")(bench_defence)
bench.command("tasks")(bench_tasks)
bench.command("converge")(bench_converge)
bench.command("rounds")(bench_rounds)
bench.command("detect")(bench_detect)
bench.command("fleet")(bench_fleet)
bench.command("commands")(bench_commands)
