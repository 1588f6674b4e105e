import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

pytest.importorskip("ray")


def create_secure_environment(directory):
    """Return the documented Ray environment: TLS with a private CA, and no token yet."""
    key, certificate = str(directory / "ray.key"), str(directory / "ray.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ray -addext"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True)
    return os.environ | {
        "HOME": str(directory),
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_KEY": key,
        "RAY_TLS_SERVER_CERT": certificate,
        "RAY_TLS_CA_CERT": certificate,
    }


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux namespaces")
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.soak
def test_two_node_cluster_matches_local_results_and_survives_node_and_head_loss(tmp_path):
    # Private namespaces restrict Ray to loopback and kill its processes on exit.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    script = Path(__file__).with_name("two_nodes.py")
    command = ["sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, script, tmp_path]
    with TemporaryDirectory() as ray_directory:  # `tmp_path` is too long for Ray's socket paths
        result = subprocess.run(
            [*unshare, *command],
            env=create_secure_environment(tmp_path) | {"RAY_TMPDIR": ray_directory},
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "passed"
