import numpy as np
import pytest
import torch
from safetensors.numpy import save
from xxhash import xxh3_128_hexdigest

from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import shift_weights


def set_first_value(name, value):
    def corrupt(weights):
        weights[name].flat[0] = value
        return {"weights": weights}

    return corrupt


def replace_tensors(**tensors):
    return lambda weights: {"weights": weights | {f"0.{k}": v for k, v in tensors.items()}}


FAULTS = [
    (set_first_value("0.weight", np.nan), pb.REFUSAL_NOT_FINITE, "'0.weight' holds NaN"),
    (set_first_value("0.bias", -np.inf), pb.REFUSAL_NOT_FINITE, "'0.bias'"),
    (set_first_value("1.running_mean", np.inf), pb.REFUSAL_NOT_FINITE, "'1.running_mean'"),
    (set_first_value("0.weight", 3e38), pb.REFUSAL_OUT_OF_RANGE, "moved by more than"),
    (set_first_value("1.running_var", -1), pb.REFUSAL_OUT_OF_RANGE, "negative"),
    (replace_tensors(bias=np.zeros(4, np.float32)), pb.REFUSAL_WRONG_TENSORS, "F32[4], but"),
    (replace_tensors(bias=np.zeros(3, np.float64)), pb.REFUSAL_WRONG_TENSORS, "F64[3], but"),
    (replace_tensors(extra=np.zeros(3, np.float32)), pb.REFUSAL_WRONG_TENSORS, "'0.extra' is not"),
    (lambda w: {"weights": {"0.bias": w["0.bias"]}}, pb.REFUSAL_WRONG_TENSORS, "is missing"),
    (lambda w: {"weights": b"\x80\x04a pickle"}, pb.REFUSAL_MALFORMED, "not a safetensors"),
    (lambda w: {"weights": w, "sample_count": 0}, pb.REFUSAL_BAD_SAMPLE_COUNT, "is 0"),
    (lambda w: {"weights": w, "sample_count": -5}, pb.REFUSAL_BAD_SAMPLE_COUNT, "is -5"),
    (lambda w: {"weights": w, "size": 2**50}, pb.REFUSAL_TOO_LARGE, "the limit is"),
]


def test_bad_content_is_rejected_with_its_cause_and_counts_as_the_response(new_run):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    run = new_run(model=model, run={"rounds": len(FAULTS), "deadline_seconds": 3600}).serve()
    valid_client, invalid_client = run.connect_clients("good", "bad")
    for number, (corrupt, expected_code, expected_detail) in enumerate(FAULTS, start=1):
        weights = {
            name: values.copy() for name, values in invalid_client.download_weights(number).items()
        }
        receipt = invalid_client.upload(number, **corrupt(weights))
        assert receipt.refusal == expected_code, receipt.detail
        assert expected_detail in receipt.detail
        sent = valid_client.submit_update(number)
    run.finish()
    for name, values in run.export_model().items():
        np.testing.assert_allclose(values, sent[name], rtol=1e-6)
    assert len(run.read_log("update.refused")) == len(FAULTS)


@pytest.fixture
def two_clients(new_run):
    return new_run(run={"deadline_seconds": 3600}).serve().connect_clients("a", "b")


def test_a_truncated_upload_is_rejected_and_can_be_resumed(two_clients):
    a, b = two_clients
    start = a.download_weights(1)
    data = save(shift_weights(start, 2))
    receipt = a.upload(1, data, truncate_at=50)
    assert receipt.refusal == pb.REFUSAL_INCOMPLETE
    assert f"ended at 50 of {len(data)}" in receipt.detail
    assert a.stub.Uploaded(pb.ModelFile(digest=xxh3_128_hexdigest(data))).count == 50
    assert a.upload(1, data, offset=60).refusal == pb.REFUSAL_INCOMPLETE
    assert a.upload(1, data, offset=50).refusal == pb.REFUSAL_NONE
    b.submit_update(1, 0)
    np.testing.assert_allclose(a.download_weights(2)["bias"], start["bias"] + 1, rtol=1e-6)


def test_bytes_that_do_not_match_their_digest_or_size_are_dropped(two_clients):
    a, _ = two_clients
    weights = a.download_weights(1)
    assert a.upload(1, weights, digest="0" * 32).refusal == pb.REFUSAL_CORRUPTED
    assert a.upload(1, weights, size=20).refusal == pb.REFUSAL_CORRUPTED
    assert a.upload(1, weights).refusal == pb.REFUSAL_NONE


def test_repeated_conflicting_and_early_uploads_each_have_one_result(two_clients):
    a, b = two_clients
    sent = a.submit_update(1, 2)
    assert a.upload(1, sent).refusal == pb.REFUSAL_NONE
    assert a.upload(1, shift_weights(sent, 1)).refusal == pb.REFUSAL_CONFLICT
    assert a.upload(1, sent, sample_count=11).refusal == pb.REFUSAL_CONFLICT
    assert a.upload(2, sent).refusal == pb.REFUSAL_NOT_ASKED
    b.submit_update(1, 0)
    np.testing.assert_allclose(a.download_weights(2)["bias"], sent["bias"] - 1, rtol=1e-6)
    retry_receipt = a.upload(1, sent)  # its first receipt may have been lost
    assert (retry_receipt.refusal, retry_receipt.answered_round) == (pb.REFUSAL_NONE, 1)


def test_a_late_upload_is_rejected_unless_its_sender_is_under_observation(new_run):
    run = new_run(run={"rounds": 2, "min_clients": 3, "grace_seconds": 0}).serve()
    a, slow, banned = run.connect_clients("a", "slow", "banned")
    run.apply_action("ban", "banned")
    start = a.submit_update(1, 0)
    slow.stub.Leave(pb.LeaveRequest())
    a.wait_for_assignment(2)
    receipt = slow.upload(1, start)
    assert (receipt.refusal, receipt.detail) == (pb.REFUSAL_LATE, "round 1 has closed")
    receipt = banned.upload(1, shift_weights(start, 9))
    assert (receipt.refusal, receipt.answered_round) == (pb.REFUSAL_NONE, 2)
    run.apply_action("unban", "banned")
    a.submit_update(2, 0)
    slow.submit_update(2, 0)
    run.finish()
    np.testing.assert_array_equal(run.export_model()["bias"], start["bias"])
