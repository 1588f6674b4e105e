"""What `fedwarden doctor` checks in a coordinator's directory."""

import socket
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from fedwarden_common.addresses import LOOPBACK_HOSTS, format_endpoint, is_loopback
from fedwarden_common.credentials import prioritize_hosts
from fedwarden_common.diagnostics import DiagnosticReport, count_tensor_bytes
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.tls_probe import ADD_HOST_ADVICE, format_route, probe_both_ports
from fedwarden_server.defence import build_defence
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from fedwarden_server.rpc.grpc_server import get_bind_address
from fedwarden_server.settings.schema import NetworkSettings
from fedwarden_server.storage.directory import RunDirectory
from fedwarden_server.storage.integrity import verify_file


def diagnose_run(report: DiagnosticReport, root: Path, hosts: Sequence[str]) -> None:
    """Adds the checks of the run in `root` to `report`. The certificate must cover `hosts`."""
    directory = RunDirectory(root)
    with report.catch_errors("settings"):
        settings = directory.settings
        report.add("settings", f"{directory.settings_file} is valid")
    if not report.is_healthy:
        return
    with report.catch_errors("key"):
        report.check_key_is_private(directory.authority_file)
    with report.catch_errors("store"):
        _check_storage(report, directory)
    for spec in settings.run.function_specs if directory.manifest.validation else ():
        with report.catch_errors("model"):
            (root / spec.file).read_bytes()
            report.add("model", f"analysis can read {spec}")
    with report.catch_errors("defence"):
        report.add("defence", build_defence(directory).format_summary())
    with report.catch_errors("address"):
        _check_network(report, directory, hosts)


def _check_storage(report: DiagnosticReport, directory: RunDirectory) -> None:
    manifest, run = directory.manifest, directory.settings.run
    with closing(directory.open_journal()) as journal:
        verified_round = journal.get_latest_verified_round()
        client_count = len(journal.get_clients_by_name())
    for digest in filter(None, (verified_round.vetted, manifest.frozen)):
        verify_file(directory.get_model_path(digest), digest)
    if manifest.validation:
        verify_file(directory.validation_file, manifest.validation)
    report.add(
        "store", f"the journal opens, and the model of round {verified_round.number} is whole"
    )
    # A round keeps its model twice: as aggregated, and as verified.
    max_file_count = client_count * run.sample * min(run.rounds, run.keep_updates + 1)
    max_file_count += 2 * min(run.rounds, run.keep_models)
    stored_count = sum(1 for _ in directory.state.rglob("*.safetensors"))
    required_bytes = max(0, round(max_file_count) - stored_count) * count_tensor_bytes(
        manifest.layout.exchanged_tensors
    )
    report.check_disk_space(directory.state, required_bytes)


def _check_network(
    report: DiagnosticReport, directory: RunDirectory, extra_hosts: Sequence[str]
) -> None:
    network = directory.settings.network
    for host in prioritize_hosts(extra_hosts, ()):
        if host not in (*network.hosts, *LOOPBACK_HOSTS):
            report.add("address", f"the certificate lacks {host}: {ADD_HOST_ADVICE}.", "failed")
    bind_address = get_bind_address(network)
    if is_loopback(bind_address):
        fix = (
            "remove network.listen" if network.listen else f"pick a name for it, {ADD_HOST_ADVICE}"
        )
        report.add("address", f"only this machine can connect. For others, {fix}.", "warning")
    if not directory.is_locked:
        report.add("serve", "not running. `fedwarden serve` starts it.", "warning")
        _check_ports_are_free(report, network)
        return
    ca_certificate = CertificateAuthority.load(directory.authority_file).certificate_pem
    for host in network.hosts:
        # Behind NAT or in a container, a name may resolve here only for the clients.
        with report.catch_errors("address", result_on_error="warning"):
            probe_both_ports(host, network.port, ca_certificate)
            report.add("address", f"`serve` answers at {format_route(host, network.port)}")


def _check_ports_are_free(report: DiagnosticReport, network: NetworkSettings) -> None:
    host = (
        "0.0.0.0" if (bind_address := get_bind_address(network)) == "::" else bind_address
    )  # IPv6 may be off
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in (network.port, network.port + 1):
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            raise ConfigurationError(
                f"cannot listen on {format_endpoint(host, port)}: {error.strerror}. Stop the "
                "process that uses it, or change network.port or network.listen in fedwarden.toml."
            ) from None
    report.add("address", f"ports {network.port} and {network.port + 1} are free")
