"""No input from a peer causes a crash, a hang, or a reply that reveals internals."""

import random

import grpc
import psutil
import pytest
import torch
from grpc import StatusCode
from safetensors.numpy import save
from xxhash import xxh3_128_hexdigest

from faults import fuzzing
from faults.fuzzing import EDGE_VALUES, assert_no_internals, corrupt_update, mutate_bytes
from fedwarden_common.tokens import decode_token
from fedwarden_proto.v1 import federation_pb2 as pb
from fedwarden_proto.v1.enrolment_pb2 import EnrolRequest
from fedwarden_server.runtime.limits import RateLimit
from support.fault_injection import ForkedProcess, open_enrolment_channel, start_coordinator
from support.harness import TIMEOUT_SECONDS

pytestmark = [
    pytest.mark.timeout(3600),
    pytest.mark.parametrize("scale", [1, pytest.param(30, marks=pytest.mark.soak)]),
]


def run_fuzz_target(fuzz, *arguments):
    process = ForkedProcess(target=fuzzing.run_with_resource_limits, args=(fuzz, *arguments))
    process.start()
    return process.wait() == 0


def test_tensor_headers(new_run, scale):
    run = new_run(model=torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.BatchNorm1d(32)))
    with run.open_journal() as journal:
        base = run.directory.get_model_path(journal.get_round(0).model)
    assert run_fuzz_target(fuzzing.fuzz_updates, 2000 * scale, run.root, base)


def test_tokens(new_run, scale):
    assert run_fuzz_target(fuzzing.fuzz_tokens, 2000 * scale, new_run().invite("a"))


def test_certificate_requests(scale):
    assert run_fuzz_target(fuzzing.fuzz_requests, 3000 * scale)


def check_reply(call, request):
    try:
        return call(request, timeout=TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        failure_codes = (StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.UNAVAILABLE)
        assert error.code() not in (*failure_codes, StatusCode.DEADLINE_EXCEEDED), error
        assert_no_internals(error.details())


def build_upload_messages(round_number, data, rng):
    """Returns upload messages with edge values, and with lost, repeated or reordered parts."""
    file = pb.ModelFile(digest=xxh3_128_hexdigest(data), size=len(data))
    header = pb.UploadHeader(round=round_number, file=file, samples=1, compact=rng.random() < 0.1)
    edge = rng.choice(EDGE_VALUES[:9])
    changes = [
        (header, "round", edge % 2**32),
        (header, "offset", edge % 2**64),
        (header, "samples", min(edge, 2**63 - 1)),
        (header, "train_seconds", rng.choice([float("nan"), float("inf"), -1, 1e308])),
        (header.file, "size", edge % 2**64),
        (
            header.file,
            "digest",
            rng.choice(["", "../journal.sqlite", "0" * 32, "0" * 32 + "\n"]),
        ),
    ]
    for change in rng.sample(changes, rng.randrange(3)):
        setattr(*change)
    split_index = rng.randrange(len(data) + 1)
    parts = [
        pb.UploadPart(header=header),
        *(pb.UploadPart(data=d) for d in (data[:split_index], data[split_index:])),
    ]
    if rng.random() < 0.4:
        parts = rng.choices(parts, k=rng.randrange(5))
    messages = [part.SerializeToString() for part in parts]
    return [mutate_bytes(message, rng) if rng.random() < 0.1 else message for message in messages]


def test_every_rpc_method(new_run, scale):
    rounds, rng = 30 * scale, random.Random(4)
    run = new_run(run={"rounds": rounds, "reconnect_seconds": 600})
    unlimited = RateLimit(burst=1e9, per_second=0)  # so that all input reaches the parsers
    start_coordinator(
        run,
        fuzzing.set_resource_limits,
        call_rate=unlimited,
        redemption_rate=unlimited,
        invalid_token_rate=unlimited,
        rejection_delay_seconds=0,
    )
    secret = decode_token(run.invite("invited")).secret
    run.apply_action("revoke", "invited")
    honest, fuzzer = run.connect_clients("good", "bad")
    coordinator = psutil.Process(run.process.pid)
    initial_rss = coordinator.memory_info().rss

    def get_method_path(name):
        return f"/fedwarden.v1.{name}"

    def create_stream_call(name):
        return lambda *a, **k: list(fuzzer.channel.unary_stream(get_method_path(name))(*a, **k))

    with open_enrolment_channel(run) as anonymous:
        for round_number in range(1, rounds + 1):
            model, valid = (
                fuzzer.wait_for_assignment(round_number).model,
                save(fuzzer.download_weights(round_number)),
            )
            calls = [
                (
                    anonymous.unary_unary(get_method_path("Enrolment/Enrol")),
                    EnrolRequest(secret=secret),
                ),
                (anonymous.unary_unary("/grpc.health.v1.Health/Check"), model),
                (
                    create_stream_call("Federation/Download"),
                    pb.DownloadRequest(digest=model.digest, offset=9),
                ),
                (
                    fuzzer.channel.unary_unary(get_method_path("Federation/Skip")),
                    pb.SkipRequest(round=9999),
                ),
            ] + [
                (fuzzer.channel.unary_unary(get_method_path(name)), model)
                for name in (
                    *(
                        f"Federation/{call}"
                        for call in ("Describe", "Compact", "Uploaded", "Renew")
                    ),
                    "Operator/Steer",
                )
            ]
            for call, message in calls * 2:
                check_reply(call, mutate_bytes(message.SerializeToString(), rng))
            upload = fuzzer.channel.stream_unary(
                get_method_path("Federation/Upload"), None, pb.Receipt.FromString
            )
            for _ in range(8):
                data = corrupt_update(valid, rng) if rng.random() < 0.5 else valid
                if receipt := check_reply(
                    upload, iter(build_upload_messages(round_number, data, rng))
                ):
                    assert_no_internals(receipt.detail)
            fuzzer.stub.Skip(pb.SkipRequest(round=round_number))
            assert coordinator.memory_info().rss < initial_rss + (100 << 20)
            honest.submit_update(round_number)
    run.finish()
    assert "Traceback" not in run.log_file.read_text()
    assert run.read_log("update.refused")
