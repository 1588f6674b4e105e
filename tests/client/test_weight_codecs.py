from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from safetensors.numpy import load, load_file, save_file

from fedwarden_client import connect
from fedwarden_common.data.contract import DataContract
from fedwarden_common.models.catalogue import build_model
from fedwarden_common.quantization import UpdateQuantizer, dequantize_weights
from fedwarden_common.tensors import TensorFile
from fedwarden_common.weights import get_layout
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import shift_weights


def build_cnn():
    return build_model("small-cnn-bn", DataContract())


def test_compact_and_exact_clients_share_a_run_and_end_on_the_exact_model(new_run):
    start = build_cnn()
    run = new_run(model=start).serve()
    steps = [1e-4 * torch.randn_like(parameter) for parameter in start.parameters()]

    def run_client(directory, compact):
        model = build_cnn()
        with connect(directory, compact=compact) as federation, torch.no_grad():
            for round_ in federation.rounds(model):
                for parameter, step in zip(model.parameters(), steps, strict=True):
                    parameter += step + (torch.nan if compact and round_.number == 1 else 0)
                refusal = round_.submit(samples=10).refusal
                assert refusal == ("not_finite" if compact and round_.number == 1 else None)
        return model

    with ThreadPoolExecutor() as pool:
        compact, exact = pool.map(
            run_client, [run.enrol_client("a"), run.enrol_client("b")], [True, False]
        )
    torch.testing.assert_close(compact.state_dict(), exact.state_dict(), rtol=0, atol=0)
    for final, initial, step in zip(exact.parameters(), start.parameters(), steps, strict=True):
        torch.testing.assert_close(final, initial + 3 * step, rtol=0, atol=3e-6)


def test_the_compact_encoding_is_over_three_and_a_half_times_smaller(new_run):
    a, _ = new_run(model=build_cnn()).serve().connect_clients("a", "b")
    exact = a.wait_for_assignment(1).model
    compact = a.stub.Compact(exact)
    assert exact.size / compact.size > 3.5
    quantized = load(a.download(compact))
    for name, values in load(a.download(exact)).items():
        decoded = (quantized[name] * quantized.get(f"{name}:scale", 1)).ravel()[: values.size]
        np.testing.assert_allclose(decoded, values.ravel(), atol=np.abs(values).max() / 250)
    assert a.upload(1, quantized).refusal == pb.REFUSAL_WRONG_TENSORS  # not declared as compact


def test_error_feedback_delivers_deltas_below_one_quantization_step(tmp_path):
    layout = get_layout(torch.nn.Linear(100, 20, bias=False))
    delta = np.full((20, 100), 1e-3, np.float32)
    delta[:, 0] = 1  # one quantization step is now eight times the other deltas
    zero = {"weight": np.zeros_like(delta)}
    save_file(zero, tmp_path / "base")
    save_file(shift_weights(zero, delta), tmp_path / "trained")
    base, trained = TensorFile(tmp_path / "base"), TensorFile(tmp_path / "trained")
    quantizer, total = UpdateQuantizer(layout), 0
    for _ in range(40):
        quantizer.quantize_update(trained, base, tmp_path / "quantized")
        dequantize_weights(layout, TensorFile(tmp_path / "quantized"), tmp_path / "decoded", base)
        total += load_file(tmp_path / "decoded")["weight"]
    np.testing.assert_allclose(total, 40 * delta, atol=0.005)
