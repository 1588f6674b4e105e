"""The coordinator and each client in a network namespace of its own, joined by a bridge."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from fedwarden_common.credentials import Credentials
from fedwarden_common.data.contract import DataContract
from fedwarden_common.models.catalogue import build_model
from support.harness import FEDWARDEN_COMMAND, TIMEOUT_SECONDS, wait_until

# Names and addresses that are reserved for tests and documentation.
NAME, IPV4, IPV6 = "coordinator.test", "192.0.2.1", "2001:db8::1"
NO_PROXY = {"no_grpc_proxy": f"{NAME},{IPV4},{IPV6}"}

# An NSS module that resolves every name as 127.0.0.1.
NSS_MODULE_SOURCE = """
#include <netdb.h>
#include <nss.h>
enum nss_status _nss_loopback_gethostbyname2_r(const char *name, int family, struct hostent *result,
    char *buffer, size_t size, int *error, int *host_error) {
  static char address[] = {127, 0, 0, 1}, *addresses[] = {address, 0}, *aliases[] = {0};
  if (family != AF_INET) return *host_error = NO_DATA, NSS_STATUS_NOTFOUND;
  *result = (struct hostent){(char *)name, aliases, AF_INET, 4, addresses};
  return NSS_STATUS_SUCCESS;
}
"""


@pytest.fixture(autouse=True)
def _require_namespaces():
    if os.name != "posix" or os.geteuid() != 0:
        pytest.skip("making network namespaces needs root")
    result = subprocess.run("unshare --net --mount ip link", shell=True, capture_output=True)
    if result.returncode:
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test(f"cannot make a network namespace (needs iproute2): {result.stderr.decode()}")


class NetworkNamespace:
    """A network namespace with its own hosts file. It ends with its first process."""

    def __init__(self, run, name, hosts=""):
        hosts_file, log = (
            run.work_directory / f"{name}.hosts",
            run.work_directory / f"{name}.holder",
        )
        hosts_file.write_text(f"127.0.0.1 localhost\n{hosts}\n")
        script = 'mount --bind "$0" /etc/hosts && ip link set lo up && echo up && exec sleep 600'
        self.pid = run.spawn(
            ["unshare", "--net", "--mount", "sh", "-c", script, hosts_file], log
        ).pid
        assert wait_until(log.read_text) == "up\n"
        self.nsenter_command = ["nsenter", "--net", "--mount", f"--target={self.pid}"]

    def run(self, *arguments, check=True):
        arguments = [*self.nsenter_command, *map(str, arguments)]
        return subprocess.run(arguments, check=check, stdout=subprocess.PIPE, text=True).stdout

    def run_ip(self, *lines):
        for line in lines:
            self.run("ip", *line.split())


def test_clients_reach_the_coordinator_by_name_by_ipv4_and_by_ipv6(new_run):
    contract = DataContract(classes=("0", "1"), input_shape=(4,))
    run = new_run(
        model=build_model("mlp", contract),
        contract=contract,
        run={"model": "mlp", "rounds": 2, "min_clients": 3},
        network={"hosts": [NAME, IPV4, IPV6]},
    )
    np.savez(data := run.work_directory / "data.npz", x=np.zeros((8, 4)), y=np.arange(8) % 2)
    hub = NetworkNamespace(run, "hub")
    hub.run_ip("link add hub type bridge", "link set hub up")
    hub.run_ip(f"address add {IPV4}/24 dev hub", f"address add {IPV6}/64 dev hub nodad")
    run.apply_action("pause")
    run.serve(command=[*hub.nsenter_command, *FEDWARDEN_COMMAND])

    # All get the same kind of token. Each client can reach only one of the three addresses.
    routes = {
        "name": (NAME, "192.0.2.2/24", f"{IPV4} {NAME}"),
        "ipv4": (IPV4, "192.0.2.3/24", ""),
        "ipv6": (IPV6, "2001:db8::2/64 nodad", ""),
    }
    namespaces, clients = {}, []
    for name, (_, address, hosts) in routes.items():
        namespace = namespaces[name] = NetworkNamespace(run, name, hosts)
        hub.run_ip(f"link add to-{name} type veth peer name eth0 netns {namespace.pid}")
        hub.run_ip(f"link set to-{name} master hub up")
        namespace.run_ip(f"address add {address} dev eth0", "link set eth0 up")
        train = [
            "train",
            "--join",
            run.invite(name),
            "--data",
            data,
            "-d",
            run.work_directory / name,
        ]
        log = run.work_directory / f"{name}.log"
        clients.append(
            run.spawn([*namespace.nsenter_command, *FEDWARDEN_COMMAND, *train], log, NO_PROXY)
        )
    wait_until(lambda: len(run.read_log("client.connected")) == 3, "the clients to connect")

    for name, (host, _, _) in routes.items():
        assert Credentials(run.work_directory / name).coordinator_config.hosts[0] == host
        assert namespaces[name].run("ss", "-Hltn") == "", "a client listens on no port"
    report = namespaces["ipv6"].run(*FEDWARDEN_COMMAND, "doctor", "-d", run.work_directory / "ipv6")
    assert f"the name {NAME} does not resolve" in report
    assert f"{IPV4}:{run.port} is unreachable" in report
    assert f"answers at [{IPV6}]:{run.port}" in report

    hub.run(*FEDWARDEN_COMMAND, "resume", "-d", run.root)
    assert [client.wait(TIMEOUT_SECONDS) for client in clients] == [0, 0, 0]
    run.finish()
    assert [entry["used"] for entry in run.read_log("round.done")] == [3, 3]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_client_joins_by_a_name_that_only_nss_resolves(new_run, tmp_path):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnss_loopback.so.2"]
    subprocess.run(compiler, input=NSS_MODULE_SOURCE, text=True, check=True)
    (tmp_path / "nsswitch.conf").write_text("hosts: files loopback\n")
    run = new_run(network={"hosts": [NAME], "listen": "127.0.0.1"})
    token, namespace = run.invite("a"), NetworkNamespace(run, "host")
    namespace.run("mount", "--bind", tmp_path / "nsswitch.conf", "/etc/nsswitch.conf")
    run.serve(command=[*namespace.nsenter_command, *FEDWARDEN_COMMAND])

    env = ["env", "-u", "GRPC_DNS_RESOLVER", f"LD_LIBRARY_PATH={tmp_path}", f"no_grpc_proxy={NAME}"]
    # The user's script may import gRPC before Fedwarden.
    script = "import sys, grpc, fedwarden_client as c; print(c.join(*sys.argv[1:], timeout=0))"
    assert namespace.run(*env, sys.executable, "-c", script, token, tmp_path / "a") == "a\n"
    report = namespace.run(*env, *FEDWARDEN_COMMAND, "doctor", "-d", tmp_path / "a")
    assert "admitted as the client a" in report
