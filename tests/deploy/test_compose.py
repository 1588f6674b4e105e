"""`docker compose up` in a copy of the repository, on the available Docker engine.

Without a registry or an index, set BASE_IMAGE, and WHEELS to a directory of wheels.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from fedwarden_lab.ports import find_free_ports

pytestmark = [pytest.mark.compose, pytest.mark.timeout(3600)]

REPOSITORY = Path(__file__).parents[2]
CLIENTS = ["c01", "c02", "c03", "c04", "c05"]
POISONER, WEB_PORT = "c01", 7402
CONNECT_SCRIPT = """
import socket, sys
for host, port in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        socket.create_connection((host, int(port)), 2).close()
        print(host, port)
    except OSError:
        pass
"""
LARGE_DATA_SCRIPT = (  # 1.5 GB
    "import numpy as np; np.savez('large.npz', y=np.arange(90_000) % 2, "
    "x=np.broadcast_to(np.zeros(4096, 'f'), (90_000, 4096)))"
)
IMAGE_DIRECTORY_SCRIPT = """
import pathlib, PIL.Image
for index in range(256):  # a batch of 64 has 38 MB
    (directory := pathlib.Path('images', str(index % 2))).mkdir(parents=True, exist_ok=True)
    PIL.Image.new('RGB', (224, 224), index).save(directory / f'{index}.png')
pathlib.Path('model.py').write_text(
    'from torch.nn import *\\n'
    'def build(): return Sequential(AdaptiveAvgPool2d(1), Flatten(), Linear(3, 2))'
)
"""
FETCH_SCRIPT = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"


def check_output(*arguments, **options):
    result = subprocess.run([*map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


class ComposeStack:
    def __init__(self, directory):
        self.directory, self.name, self.port = (
            directory,
            f"fedwarden-{secrets.token_hex(3)}",
            find_free_ports(),
        )
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        self._program = ["docker-compose"] if plugin.returncode else ["docker", "compose"]
        self.round_count = 100_000  # so that the run outlasts the tests, until one ends it
        self.env = {}

    def run_compose(self, *arguments):
        env = {"FEDWARDEN_WEB_PORT": str(self.port), "FEDWARDEN_ROUNDS": str(self.round_count)}
        env = os.environ | env | self.env
        return check_output(
            *self._program, "-p", self.name, *arguments, cwd=self.directory, env=env
        )

    def run_in_service(self, service, *arguments):
        return self.run_compose("exec", "-T", service, *arguments)

    def run_cli(self, *arguments):
        return json.loads(self.run_in_service("coordinator", "fedwarden", *arguments, "--json"))

    def inspect(self, service):
        return json.loads(
            check_output("docker", "inspect", self.run_compose("ps", "-aq", service).strip())
        )[0]

    def read_logs(self, service):
        return self.run_compose("logs", "--no-color", service)

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline, self.run_compose("logs", "--tail=20")
            time.sleep(2)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    assert shutil.which("docker"), "these tests need Docker, with Compose"
    clone = tmp_path_factory.mktemp("clone")
    file_names = check_output("git", "ls-files", "-zco", "--exclude-standard", cwd=REPOSITORY)
    for name in filter(lambda name: (REPOSITORY / name).is_file(), file_names.split("\0")):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, clone / name)
    for wheel in Path(os.environ.get("WHEELS", REPOSITORY / "deploy" / "wheels")).glob("*.whl"):
        shutil.copy(wheel, clone / "deploy" / "wheels")
    (clone / "client" / "fedwarden_client" / "identity.pem").write_text("a stray key file")

    stack = ComposeStack(clone)
    try:
        stack.run_compose("up", "--detach")
        stack.wait_until(lambda: re.search(r"client\.banned", stack.read_logs("coordinator")))
        stack.run_cli("pause")
        yield stack
    finally:
        print(stack.run_compose("logs", "--tail=40"))
        stack.run_compose("down", "--volumes")
        images = [f"{stack.name}-client", f"{stack.name}-coordinator"]
        subprocess.run(["docker", "rmi", "--no-prune", *images], capture_output=True)
        shutil.rmtree(clone)


def list_banned_clients(stack):
    return [c["name"] for c in stack.run_cli("status")["clients"] if c["standing"] == "banned"]


def test_only_the_poisoner_is_banned(stack):
    assert set(re.findall(r"client\.banned +(\w+)", stack.read_logs("coordinator"))) == {POISONER}
    assert f"{POISONER} is now banned" in stack.read_logs(POISONER)
    assert list_banned_clients(stack) == [POISONER]


def test_containers_are_healthy_unprivileged_and_share_no_volume(stack):
    owners = {}
    for service in ["coordinator", *CLIENTS]:
        stack.wait_until(
            lambda s=service: stack.inspect(s)["State"]["Health"]["Status"] == "healthy"
        )
        status = stack.run_in_service(service, "cat", "/proc/self/status")
        assert re.search(r"Uid:\s+10001", status) and re.search(r"CapBnd:\s+0+\n", status)
        for mount in stack.inspect(service)["Mounts"]:
            assert owners.setdefault(mount["Name"], service) == service
    setup = stack.inspect("setup")
    assert (setup["State"]["Status"], setup["HostConfig"]["NetworkMode"]) == ("exited", "none")
    assert not {mount["Name"] for mount in setup["Mounts"]} & {f"{stack.name}_{c}" for c in CLIENTS}
    assert "fw1_" not in stack.run_compose("logs") + json.dumps(stack.inspect(POISONER))
    assert stack.run_in_service(POISONER, "stat", "-c%a", "/state/identity.pem") == "600\n"


def test_images_hold_no_secret_and_no_more_than_they_need(stack):
    def list_image_files(image):
        find = ["--entrypoint=find", f"{stack.name}-{image}", "/opt/fedwarden", "/state", "/inbox"]
        return check_output("docker", "run", "--rm", "--network=none", *find)

    client, coordinator = list_image_files("client"), list_image_files("coordinator")
    assert "/fedwarden_client/" in client and "/fedwarden_server/" in coordinator
    assert not re.search(
        r"/fedwarden_server/|/prometheus_client/|/starlette/|site-packages/pip/", client
    )
    for files in (client, coordinator):
        assert not re.search(
            r"/fedwarden_lab/|/nvidia/|identity\.pem|authority\.pem|/state/", files
        )


def test_dashboard_is_on_host_loopback_and_unreachable_from_clients(stack):
    settings = stack.inspect("coordinator")["NetworkSettings"]
    published = {port: bindings for port, bindings in settings["Ports"].items() if bindings}
    assert published == {f"{WEB_PORT}/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(stack.port)}]}
    on_host = ["docker", "run", "--rm", "--network=host", "--entrypoint=python"]
    metrics = f"http://127.0.0.1:{stack.port}/metrics"
    assert "fedwarden_" in check_output(
        *on_host, f"{stack.name}-client", "-c", FETCH_SCRIPT, metrics
    )

    networks = settings["Networks"].values()
    assert len(networks) == 2
    targets = ["coordinator", WEB_PORT, "dashboard", WEB_PORT, "127.0.0.1", stack.port]
    for network in networks:
        targets += [network["IPAddress"], WEB_PORT]
        targets += [network["Gateway"], stack.port] if network["Gateway"] else []
    reachable = stack.run_in_service(
        POISONER, "python", "-c", CONNECT_SCRIPT, *targets, "coordinator", 7400
    )
    assert reachable == "coordinator 7400\n"


def test_the_run_and_the_ban_survive_restarts(stack):
    for service in ("coordinator", POISONER, "c02"):
        stack.run_compose("stop", service)
        assert stack.inspect(service)["State"]["ExitCode"] == 0
        stack.run_compose("restart", "--no-deps", service)
    stack.wait_until(lambda: stack.read_logs(POISONER).count("is now banned") == 2)
    stack.run_cli("resume")
    stack.run_compose("restart", "--no-deps", "coordinator")  # this time in the middle of a round
    round_number = stack.run_cli("status")["round"] + 2
    stack.wait_until(
        lambda: all(f"round {round_number} of" in stack.read_logs(c) for c in ("c02", "c03"))
    )
    stack.run_cli("pause")
    assert "resuming at round" in stack.read_logs("coordinator")
    assert "new key" not in stack.read_logs("coordinator")
    assert list_banned_clients(stack) == [POISONER]


def test_clients_reach_the_coordinator_when_docker_injects_a_proxy(stack, tmp_path, monkeypatch):
    proxy = "http://127.0.0.1:3128"  # nothing listens on a container's own loopback
    user_directory = Path(os.environ.get("DOCKER_CONFIG", Path.home() / ".docker"))
    config = {}
    for path in user_directory.glob("*"):  # contexts and plug-ins select the engine and Compose
        if path.name == "config.json":
            config = json.loads(path.read_text())
        else:
            (tmp_path / path.name).symlink_to(path)
    config["proxies"] = {"default": {"httpProxy": proxy, "httpsProxy": proxy}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(stack, "env", {"DOCKER_CONFIG": str(tmp_path)})

    stack.run_compose("up", "--detach", "--force-recreate")
    for service in ("coordinator", "c02"):
        assert stack.run_in_service(service, "printenv", "https_proxy") == f"{proxy}\n"
        report = stack.run_in_service(service, "fedwarden", "doctor")
        assert "answers at coordinator:7400\n" in report
    round_number = stack.run_cli("status")["round"] + 1
    stack.run_cli("resume")
    stack.wait_until(lambda: f"round {round_number} of" in stack.read_logs("c02"))
    stack.run_cli("pause")


def test_a_finished_run_starts_again_without_an_error(stack):
    def have_clients_finished():
        states = [stack.inspect(client)["State"] for client in CLIENTS]
        return all((state["Status"], state["ExitCode"]) == ("exited", 0) for state in states)

    stack.round_count = stack.run_cli("status")["round"] + 1
    stack.run_compose("up", "--detach")
    stack.run_cli("resume")
    stack.wait_until(have_clients_finished)
    stack.run_compose("down")
    stack.run_compose("up", "--detach")
    stack.wait_until(have_clients_finished)
    assert "the run is complete" in stack.read_logs("c02")
    assert "error" not in stack.run_compose("logs")
    assert stack.run_cli("export", "/state/model.safetensors")["round"] == stack.round_count


def test_a_client_reads_more_data_than_it_has_memory(stack):
    script = f"""
    python -c "{LARGE_DATA_SCRIPT}"
    fedwarden init -d run --model=mlp --classes=0,1 --input-shape=4096 --rounds=1 \\
        --min-clients=1 --detector=none --set=training.batch_size=256
    fedwarden serve -d run &
    fedwarden train -d edge --join "$(fedwarden invite -d run a)" --data=large.npz --threads=1 2>&1
    """
    limits = ["--network=none", "--memory=700m", "--memory-swap=700m", "--volume=/state"]
    image = ["--entrypoint=sh", f"{stack.name}-coordinator"]
    log = check_output("docker", "run", "--rm", *limits, *image, "-ec", script)
    assert "trains on 90,000 examples" in log
    assert "round 1 of 1" in log


def test_a_client_prefetches_batches_larger_than_the_default_shared_memory(stack):
    script = f"""
    python -c "{IMAGE_DIRECTORY_SCRIPT}"
    fedwarden init -d run --model=model.py:build --validation=images --input-shape=3,224,224 \\
        --rounds=1 --min-clients=1 --detector=none --set=training.batch_size=64
    fedwarden serve -d run &
    timeout 240 fedwarden train -d edge --join "$(fedwarden invite -d run a)" --data=images \\
        --model=model.py:build --workers=4 --threads=1 2>&1
    """
    options = ["--network=none", "--shm-size=64m", "--volume=/state", "--entrypoint=sh"]
    image = f"{stack.name}-coordinator"
    assert "round 1 of 1" in check_output("docker", "run", "--rm", *options, image, "-ec", script)
