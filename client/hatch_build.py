"""Adds the packages that the client shares with the coordinator to the client-only wheel."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SHARED_PACKAGES = ("common/fedwarden_common", "proto/fedwarden_proto")
# The stubs reject a protobuf runtime older than their generator, and flwr requires protobuf 6.
# They hold only serialized proto3 descriptors, which it reads: `make test-install` verifies that.
_RUNTIME_CHECK = re.compile(
    r"^_runtime_version\.ValidateProtobufRuntimeVersion\(.*?^\)\n", re.M | re.S
)


class SharedPackagesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        repository = Path(self.root).parent
        self._stub_directory = TemporaryDirectory()
        build_data["extra_metadata"][str(repository / "LICENSE")] = "LICENSE"
        for package in (repository / name for name in _SHARED_PACKAGES):
            if not package.is_dir():
                raise FileNotFoundError(f"{package} is missing. Build in a clone, with --wheel.")
            for path in [*package.rglob("*.py"), *package.rglob("*.pyi"), package / "py.typed"]:
                source = path
                if path.name.endswith("_pb2.py"):
                    source = Path(self._stub_directory.name, path.name)
                    source.write_text(_RUNTIME_CHECK.sub("", path.read_text()))
                build_data["force_include"][str(source)] = str(path.relative_to(package.parent))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._stub_directory.cleanup()
