"""Wrapped, quantized and partly frozen models in a real federation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from opacus import PrivacyEngine
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization
from torch.utils.data import DataLoader, TensorDataset

from fedwarden_client import ModelError, connect
from fedwarden_common.data.contract import DataContract

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def build_mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def build_quantized_mlp():
    model = nn.Sequential(quantization.QuantStub(), *build_mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def generate_examples(seed):
    y = torch.arange(240) % 3
    noise = torch.randn(240, 8, generator=torch.Generator().manual_seed(seed))
    return 4 * torch.eye(3, 8)[y] + noise, y


def build_training_objects(model, seed):
    loader = DataLoader(TensorDataset(*generate_examples(seed)), batch_size=24)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), loader


def train_epoch(model, optimizer, loader):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def run_clients(run, clients):
    def run_client(directory, client):
        with connect(directory) as federation:
            for round_ in federation.rounds(client[0]):
                train_epoch(*client)
                assert round_.submit(samples=240).accepted

    directories = [run.enrol_client(f"client{index}") for index in range(len(clients))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_client, directories, clients))
    run.finish()
    run.export_model()
    return load_file(run.work_directory / "export.safetensors")


def compute_accuracy(model):
    x, y = generate_examples(99)
    return (model.eval()(x).argmax(dim=1) == y).float().mean().item()


def test_private_compiled_and_plain_clients_share_a_run(new_run):
    torch.manual_seed(0)
    initial, compiled, exported = build_mlp(), build_mlp(), build_mlp()
    initial[0] = torch.compile(initial[0], backend="eager")
    compiled[2] = torch.compile(compiled[2], backend="eager")
    run = new_run(model=initial, run={"rounds": 4, "min_clients": 3}).serve()
    model, optimizer, loader = build_training_objects(build_mlp(), 0)
    private = PrivacyEngine().make_private(
        module=model, optimizer=optimizer, data_loader=loader, noise_multiplier=1, max_grad_norm=2
    )
    clients = [private, build_training_objects(compiled, 1), build_training_objects(build_mlp(), 2)]
    exported.load_state_dict(run_clients(run, clients))
    assert compute_accuracy(exported) > 0.9
    for model, _, _ in clients:
        torch.testing.assert_close(list(model.parameters()), list(exported.parameters()))


def test_per_channel_quantization_aware_training_federates(new_run):
    torch.manual_seed(0)
    run = new_run(
        model=build_quantized_mlp(),
        contract=DataContract(classes=["a", "b", "c"]),
        validation=generate_examples(98),
        run={"rounds": 4, "min_clients": 3, "model": f"{__file__}:build_quantized_mlp"},
        defence={"detector": "warden"},
    ).serve()
    clients = [build_training_objects(build_quantized_mlp(), seed) for seed in range(3)]
    exported = build_quantized_mlp()
    exported.load_state_dict(run_clients(run, clients))
    observer = exported[0].activation_post_process.activation_post_process
    assert -4 < observer.min_val < -1.5 and 4.5 < observer.max_val < 8  # the range of the inputs
    assert compute_accuracy(quantization.convert(exported.eval())) > 0.9
    with run.open_journal() as journal:
        assert journal.get_round(4).accuracy > 0.9


def test_submit_rejects_a_changed_model_until_the_change_is_undone(new_run, caplog):
    initial, model = build_mlp(), build_mlp()
    initial[0].requires_grad_(False)
    run = new_run(model=initial, run={"rounds": 1, "min_clients": 1}).serve()
    with connect(run.enrol_client("a")) as federation:
        for round_ in federation.rounds(model):
            train_epoch(*build_training_objects(model, 0))
            with pytest.raises(ModelError, match=r"changed '0.weight' and 1 more.*frozen"):
                round_.submit(samples=240)
            model[0].load_state_dict(initial[0].state_dict())
            model.double()
            with pytest.raises(ModelError, match="cast to another dtype"):
                round_.submit(samples=240)
            model.float()
            assert round_.submit(samples=240).accepted
            model[0].bias.data += 1
    run.finish()
    assert "changed '0.bias'" in caplog.text
    torch.testing.assert_close(model.state_dict(), convert_to_tensors(run.export_model()))


def convert_to_tensors(arrays):
    return {name: torch.from_numpy(values) for name, values in arrays.items()}
