"""Generates docker-compose.yml for any number of clients, using only the standard library."""

import argparse
import json
import re
from pathlib import Path
from string import Template

DEPLOY_DIRECTORY = Path(__file__).resolve().parent
MAX_CLIENT_COUNT = 999  # the coordinator's image has a mount point for each


def render_compose_file(client_count: int, poisoner_count: int, hosts: list[str]) -> str:
    """Returns the Compose file for `client_count` clients, the first `poisoner_count` poisoned.

    `hosts` are the coordinator's external names. If there are any, its gRPC ports are published.
    """
    # The same client keeps its name, and so its volumes, when the count changes.
    names = [f"c{number:02}" for number in range(1, client_count + 1)]
    host_options = [f"--host={host}" for host in hosts]
    options = [f"--poisoner={name}" for name in names[:poisoner_count]] + [
        f"--client={name}" for name in names
    ]
    command = [
        "python3 deploy/make_compose.py",
        f"--clients={client_count} --poisoners={poisoner_count}",
    ]
    return Template((DEPLOY_DIRECTORY / "compose.template.yml").read_text()).substitute(
        command=" ".join([*command, *host_options]),
        setup_options="".join(f"\n      - {option}" for option in options),
        hosts=json.dumps(["coordinator", *hosts]),
        inboxes="".join(f"\n      - {name}-inbox:/inboxes/{name}" for name in names),
        published='\n      - "7400-7401:7400-7401"' if hosts else "",
        clients="\n".join(
            _render_service(name, has_build_section=name == names[0]) for name in names
        ),
        volumes="".join(f"\n  {name}:\n  {name}-inbox:" for name in names),
    )


def _render_service(name: str, *, has_build_section: bool) -> str:
    lines = [
        f"  {name}:",
        "    <<: *client",
        *(["    build: {<<: *build, target: client}"] if has_build_section else []),
        f'    volumes: ["{name}:/state", "{name}-inbox:/inbox:ro"]',
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    """Parses the command line and writes the Compose file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=5)
    parser.add_argument(
        "--poisoners", type=int, default=1, help="How many clients get flipped labels."
    )
    parser.add_argument(
        "--host",
        action="append",
        default=[],
        help="This machine's name or address. Publishes ports 7400 and 7401 to other machines.",
    )
    parser.add_argument(
        "--output", type=Path, default=DEPLOY_DIRECTORY.parent / "docker-compose.yml"
    )
    options = parser.parse_args()
    if not 1 <= options.clients <= MAX_CLIENT_COUNT:
        parser.error(f"--clients must be from 1 to {MAX_CLIENT_COUNT}")
    if not 0 <= 2 * options.poisoners < options.clients:
        parser.error("--poisoners must be 0, or fewer than half of the clients")
    if not all(re.fullmatch(r"[\w.:-]+", host, re.ASCII) for host in options.host):
        parser.error("--host takes a name or an IP address, without a scheme")
    options.output.write_text(render_compose_file(options.clients, options.poisoners, options.host))
    print(f"wrote {options.output}. Start it with `docker compose up --remove-orphans`.")


if __name__ == "__main__":
    main()
