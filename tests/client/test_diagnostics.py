"""Each fault is real, and `doctor` must name it and its fix."""

import json
import socket
import ssl
from base64 import b64encode
from contextlib import closing

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from fedwarden_client import connect, join
from fedwarden_client.diagnostics.command import doctor
from fedwarden_common import channel
from fedwarden_common.credentials import Credentials
from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import CoordinatorUnreachableError
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.proxy import BYPASS_VARIABLES, PROXY_VARIABLES
from fedwarden_server.identity.certificate_authority import CertificateAuthority
from support.clocks import build_clock_skew_command, expire_certificate
from support.connect_proxy import ConnectProxy
from support.harness import run_cli


def run_doctor(directory, *arguments):
    """Returns the warnings and failures by subject. It runs in-process to import torch once."""
    app = typer.Typer()
    app.command()(doctor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedwarden_client.diagnostics.command.configure_logging", lambda: None)
        result = CliRunner().invoke(
            app, ["--json", "-d", *map(str, [directory, *arguments])], catch_exceptions=False
        )
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["healthy"] else 1)
    problems = {}
    for check in report["checks"]:
        if check["result"] in ("warning", "failed"):
            problems[check["subject"]] = (
                f"{problems.get(check['subject'], '')}{check['result']}: {check['detail']}"
            )
    return problems


def stop_coordinator(run):
    run.process.terminate()
    run.process.wait()


def edit_settings(run, old, new):
    text = run.directory.settings_file.read_text()
    assert old in text
    run.directory.settings_file.write_text(text.replace(old, new))


def test_doctor_passes_a_valid_setup_unchanged_and_then_reports_each_fault(new_run, tmp_path):
    run = new_run().serve()
    token, directory = run.invite("a"), tmp_path / "a"
    assert run_doctor(directory, "--join", token) == {}
    assert "neither a run nor a key" in run_doctor(directory)["directory"]
    join(token, directory)
    client, files = (
        run.connect(directory),
        {path: path.read_bytes() for path in directory.iterdir()},
    )
    output = run_cli("doctor", "-d", directory).stdout
    assert "admitted as the client a" in output
    assert {path: path.read_bytes() for path in directory.iterdir()} == files
    assert client.stream_errors.empty()
    operator_directory = run.enrol_client("olga", "operator")
    assert run_doctor(operator_directory) == {}

    expire_certificate(run, operator_directory)
    assert run_doctor(operator_directory).keys() == {"certificate"}
    assert (
        "`fedwarden invite --operator olga -d RUN_DIR`"
        in run_doctor(operator_directory)["certificate"]
    )
    (directory / "identity.pem").chmod(0o644)
    assert "chmod 600" in run_doctor(directory)["key"]
    (directory / "identity.pem").chmod(0o600)
    run.apply_action("revoke", "a")
    assert "revoked" in run_doctor(directory)["access"]

    stop_coordinator(run)
    assert f"failed: nothing listens at 127.0.0.1:{run.port}" in run_doctor(directory)["address"]
    CertificateAuthority.create().save(run.directory.authority_file)
    run.serve()
    assert "is not this federation's coordinator" in run_doctor(directory)["address"]
    (directory / "identity.pem").write_text("")
    assert "is corrupted" in run_doctor(directory)["directory"]


def test_a_host_is_added_without_a_new_enrolment(new_run):
    run = new_run(network={"listen": "127.0.0.1"}).serve()
    directory = run.enrol_client("a")
    key_id = Credentials(directory).identity.key_id
    stop_coordinator(run)
    edit_settings(
        run, 'listen = "127.0.0.1"\n# The lifetime', 'listen = "127.0.0.2"\n# The lifetime'
    )
    run.serve()
    problems = run_doctor(directory, "--host", "127.0.0.2")["address"]
    assert "certificate does not name 127.0.0.2" in problems
    assert "add it to network.hosts" in problems
    assert "certificate lacks 127.0.0.2" in run_doctor(run.root, "--host", "127.0.0.2")["address"]

    stop_coordinator(run)
    edit_settings(run, 'hosts = ["127.0.0.1"]', 'hosts = ["127.0.0.2"]')
    run.serve()
    assert "127.0.0.2, 127.0.0.1" in run_cli("join", "--host", "127.0.0.2", "-d", directory).stdout
    with connect(directory, timeout=30) as federation:
        assert federation.standing == "trusted"
    assert Credentials(directory).identity.key_id == key_id
    assert run_doctor(directory)["address"].startswith("warning: nothing listens at 127.0.0.1")


def test_doctor_and_the_client_agree_behind_a_proxy(new_run, tmp_path, monkeypatch):
    host = "coordinator.test"  # only the proxy knows where it is
    run = new_run(network={"hosts": [host], "listen": "127.0.0.1"}).serve()
    token, directory = run.invite("a"), tmp_path / "a"
    for name in (*PROXY_VARIABLES, *BYPASS_VARIABLES):
        monkeypatch.delenv(name, raising=False)

    with closing(ConnectProxy(f"Basic {b64encode(b'me@corp:s3cr3t').decode()}")) as proxy:
        monkeypatch.setenv("https_proxy", f"http://me%40corp:wrong@127.0.0.1:{proxy.port}")
        problem = run_doctor(directory, "--join", token)["address"]
        assert f"through the proxy 127.0.0.1:{proxy.port} of $https_proxy" in problem
        assert "407" in problem and f"add {host} to $no_proxy" in problem
        with pytest.raises(CoordinatorUnreachableError, match="proxy allows CONNECT") as info:
            join(token, directory, timeout=0)
        assert "wrong" not in problem + str(info.value)

        monkeypatch.setenv("https_proxy", f"http://me%40corp:s3cr3t@127.0.0.1:{proxy.port}")
        assert run_doctor(directory, "--join", token) == {}
        with monkeypatch.context() as patch:  # a failure that affects gRPC but not the TLS probe
            options = [*channel._CLIENT_OPTIONS, ("grpc.ssl_target_name_override", "other.test")]
            patch.setattr(channel, "_CLIENT_OPTIONS", options)
            assert "but a gRPC call fails" in run_doctor(directory, "--join", token)["address"]
        join(token, directory)
        assert run_doctor(directory) == {}
        with connect(directory, timeout=30) as federation:
            assert federation.standing == "trusted"
        assert proxy.targets == {f"{host}:{run.port}", f"{host}:{run.port + 1}"}


def test_doctor_measures_a_skew_that_handshakes_still_tolerate(new_run):
    run = new_run().serve(command=build_clock_skew_command(-600))
    problems = run_doctor(run.enrol_client("a"))
    assert problems.keys() == {"clock"}
    assert "about 10 min ahead of the coordinator's. Set the clock" in problems["clock"]


def test_doctor_reports_a_wrong_model_and_unreadable_data(new_run, tmp_path):
    contract = DataContract(classes=("cat", "dog"), input_shape=(1, 8, 8), images=True)
    model = build_model("small-cnn", contract)
    directory = (
        new_run(model=model, contract=contract, run={"model": "small-cnn"})
        .serve()
        .enrol_client("a")
    )
    pixels = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    for name in contract.classes:
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / "data" / name / "1.png")
    assert run_doctor(directory, "--data", tmp_path / "data") == {}

    problems = run_doctor(directory, "--model", "mlp", "--data", tmp_path / "nowhere")
    assert "not the run's model" in problems["model"]
    assert "no data at" in problems["data"]
    truncated = tmp_path / "data" / "dog" / "1.png"
    truncated.write_bytes(truncated.read_bytes()[:200])
    assert str(truncated) in run_doctor(directory, "--data", tmp_path / "data")["data"]


def test_doctor_checks_a_coordinator(new_run):
    run = new_run()
    assert run_doctor(run.root).keys() == {"address", "serve"}
    assert "only this machine can connect" in run_doctor(run.root)["address"]
    with socket.create_server(("127.0.0.1", run.port + 1)):
        assert (
            f"failed: cannot listen on 127.0.0.1:{run.port + 1}" in run_doctor(run.root)["address"]
        )
    run.serve()
    assert f"answers at 127.0.0.1:{run.port}" in run_cli("doctor", "-d", run.root).stdout

    # Clients in other languages may verify more strictly than gRPC does.
    authority = CertificateAuthority.load(run.directory.authority_file).certificate_pem.decode()
    context = ssl.create_default_context(cadata=authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with socket.create_connection(("127.0.0.1", run.port + 1)) as connection:
        context.wrap_socket(connection, server_hostname="localhost").close()

    next(run.directory.models.iterdir()).write_bytes(b"corrupted")
    assert "corrupted" in run_doctor(run.root)["store"]
    edit_settings(run, "min_clients", "min_client")
    assert "Did you mean 'min_clients'" in run_doctor(run.root)["settings"]
