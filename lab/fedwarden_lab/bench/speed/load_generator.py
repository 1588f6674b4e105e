"""Many clients in one process, each with its own certificate and connection."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import TextIO

import grpc
import numpy as np
from safetensors.numpy import load, save
from xxhash import xxh3_128_hexdigest

from fedwarden_common.addresses import format_endpoint
from fedwarden_common.capabilities import CAPABILITIES
from fedwarden_common.credentials import Credentials
from fedwarden_common.files import CHUNK_BYTES
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.federation_pb2_grpc import FederationStub

ATTACKER_INTERVAL = 10
# Limits concurrent work, so that the shared event loop does not delay the arrival of a ban.
MAX_CONCURRENT_CLIENTS = 4


async def run_client(
    client_directory: Path,
    index: int,
    semaphore: asyncio.Semaphore,
    noise: np.ndarray,
    ban_log: TextIO,
) -> None:
    """Run the client in `client_directory`, adding `noise` to the weights in every round.

    `index` decides whether it attacks, and `semaphore` limits concurrent transfers. The arrival
    time of its first ban is written to `ban_log`.
    """
    credentials = Credentials(client_directory)
    config, rng = credentials.coordinator_config, np.random.default_rng(index)
    channel = grpc.aio.secure_channel(
        format_endpoint(config.hosts[0], config.port),
        grpc.ssl_channel_credentials(config.authority.encode(), credentials.pem, credentials.pem),
        [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)],
    )
    stub = FederationStub(channel)

    async def submit_update(assignment: pb.Assignment) -> None:
        async with semaphore:
            chunks = stub.Download(pb.DownloadRequest(digest=assignment.model.digest))
            weights = load(b"".join([chunk.data async for chunk in chunks]))
            # Free riders: among clients that all send noise, larger noise looks like privacy.
            scale = 0 if index % ATTACKER_INTERVAL == 0 and assignment.round > 1 else 1e-3
            for values in weights.values():
                start = rng.integers(len(noise) - values.size)
                values += scale * noise[start : start + values.size].reshape(values.shape)
            data = save(weights)
            file = pb.ModelFile(digest=xxh3_128_hexdigest(data), size=len(data))
            header = pb.UploadPart(
                header=pb.UploadHeader(round=assignment.round, file=file, samples=100)
            )
            starts = range(0, len(data), CHUNK_BYTES)
            await stub.Upload(
                iter([header, *(pb.UploadPart(data=data[i : i + CHUNK_BYTES]) for i in starts)])
            )

    last_round, banned = 0, False
    async with asyncio.TaskGroup() as tasks:
        async for directive in stub.Watch(
            pb.Hello(instance=client_directory.name, capabilities=CAPABILITIES), wait_for_ready=True
        ):
            if directive.standing == pb.STANDING_BANNED and not banned:
                banned = True
                print(json.dumps([client_directory.name, time.time()]), file=ban_log, flush=True)
            if directive.assignment.round > last_round:
                last_round = directive.assignment.round
                tasks.create_task(submit_update(directive.assignment))


async def main(clients_directory: Path, ban_log_path: Path) -> None:
    """Run a client for each subdirectory of `clients_directory`; log bans to `ban_log_path`."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_CLIENTS)
    noise = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    with ban_log_path.open("w") as ban_log:
        await asyncio.gather(
            *(
                run_client(client_directory, index, semaphore, noise, ban_log)
                for index, client_directory in enumerate(sorted(clients_directory.iterdir()))
            )
        )


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2])))
