"""Layouts, saving and loading for wrapped, hooked, quantized and modified models."""

import itertools
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from safetensors.torch import load_file, save_file
from torch import distributed, nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from fedwarden_client.bindings.frozen import FrozenTensorMonitor
from fedwarden_common.data.contract import DataContract
from fedwarden_common.errors import ModelError
from fedwarden_common.evaluation import predict
from fedwarden_common.layout import Layout, TensorRole
from fedwarden_common.models.checkpoint import load_checkpoint
from fedwarden_common.settings import TrainingSettings
from fedwarden_common.tasks.selection import resolve_task
from fedwarden_common.training import train
from fedwarden_common.weights import check_layout, get_layout, load_weights, save_weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
CPU = torch.device("cpu")


def build_mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))


def compile_module(module):
    return torch.compile(module, backend="eager")


def transfer_weights(source, target, path):
    layout = get_layout(source)
    save_weights(source, layout.tensors, path)
    check_layout(target, layout)
    load_weights(target, layout, path)


def assert_same_parameters(actual, expected):
    torch.testing.assert_close(
        list(actual.parameters()), list(expected.parameters()), rtol=0, atol=0
    )


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "weights.safetensors"


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_wrappers_in_any_order_keep_the_plain_names(path, process_group):
    wrappers = (compile_module, nn.parallel.DistributedDataParallel, GradSampleModule)
    plain = build_mlp()
    for order in itertools.permutations(wrappers):
        inner = model = build_mlp()
        inner[2] = compiled = compile_module(inner[2])
        for wrap in order:
            model = wrap(model)
        assert get_layout(model) == get_layout(plain)
        transfer_weights(plain, model, path)
        assert_same_parameters(model, plain)
        assert inner[2] is compiled


def test_attributes_named_like_a_wrapper_prefix_are_kept():
    model = nn.ModuleDict({"module": nn.ModuleDict({"_module": nn.Linear(2, 2, bias=False)})})
    for candidate in (model, compile_module(model), nn.DataParallel(model)):
        assert [spec.name for spec in get_layout(candidate).tensors] == ["module._module.weight"]


@pytest.mark.parametrize(
    "build",
    [lambda: nn.Sequential(compile_module(build_mlp())), lambda: GradSampleModule(build_mlp())],
)
def test_stored_names_with_wrapper_prefixes_still_load(path, build):
    source, target, restarted = build(), build(), build()
    specs = zip(get_layout(source).tensors, source.state_dict(), strict=True)
    layout = Layout(tensors=[spec.model_copy(update={"name": name}) for spec, name in specs])
    save_weights(source, layout.tensors, path)
    assert load_file(path).keys() == source.state_dict().keys()
    check_layout(target, layout)
    load_weights(target, layout, path)
    load_checkpoint(restarted, path)
    assert_same_parameters(target, source)
    assert_same_parameters(restarted, source)


def add_hooks(model, *, copy, rename, invert=True):
    def convert_entries(module, state, *_):
        for name in list(state):
            value = state.pop(name)
            state[f"saved_{name}" if rename else name] = value.detach().clone() if copy else value

    def restore_names(module, state, *_):
        for name in list(state):
            state[name.removeprefix("saved_")] = state.pop(name)

    model.register_state_dict_post_hook(convert_entries)
    if invert:
        model.register_load_state_dict_pre_hook(restore_names)
    return model


@settings(max_examples=40)
@given(st.sets(st.sampled_from(["copy", "rename", "tie", "parametrize", "freeze", "inference"])))
def test_weights_load_in_place_with_the_expected_roles(tmp_path_factory, features):
    def build_model():
        model = nn.Sequential(*build_mlp(), nn.Linear(4, 4), nn.BatchNorm1d(4))
        if "tie" in features:
            model[2].weight = model[0].weight
        if "parametrize" in features:
            parametrizations.weight_norm(model[3])
        model[1].requires_grad_("freeze" not in features)
        return model

    def list_roles(model):
        return [(spec.role, len(spec.aliases)) for spec in get_layout(model).tensors]

    options = {"copy": "copy" in features, "rename": "rename" in features}
    source = add_hooks(build_model(), **options)
    source(torch.randn(8, 4))
    with torch.inference_mode("inference" in features):
        target = add_hooks(build_model(), **options)
    parameter_ids = list(map(id, target.parameters()))
    transfer_weights(source, target, tmp_path_factory.mktemp("hooks") / "weights")
    assert list_roles(source) == list_roles(build_model())
    assert list(map(id, target.parameters())) == parameter_ids
    assert_same_parameters(target, source)
    assert torch.equal(target[4].running_mean, source[4].running_mean)


def test_a_hook_without_an_inverse_is_rejected(path):
    source, target = (add_hooks(build_mlp(), copy=True, rename=True, invert=False) for _ in "ab")
    with pytest.raises(ModelError, match=r"'saved_0.weight' did not load.*hook"):
        transfer_weights(source, target, path)


def test_ties_that_differ_from_the_run_are_rejected(path):
    tied, untied = build_mlp(), build_mlp()
    tied[2].weight = tied[0].weight
    with pytest.raises(ModelError, match=r"ties '2.weight' to '0.weight'"):
        save_weights(untied, get_layout(tied).tensors, path)
    with pytest.raises(ModelError, match="this model ties it"):
        transfer_weights(untied, tied, path)


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda model: model.half(), "cast to another dtype.*autocast"),
        (lambda model: model.to("meta"), "meta device.*to_empty"),
        (lambda model: model.add_module("2", nn.Linear(4, 2)), "resized or replaced.*deepcopy"),
        (lambda model: model.add_module("1", nn.Identity()), "fused.*'1.weight' is missing"),
        (lambda model: model.append(nn.Linear(4, 4)), "added.*'3.bias'"),
        (lambda model: prune.l1_unstructured(model[0], "weight", 2), "pruned"),
        (lambda model: model.register_buffer("edges", torch.eye(2).to_sparse()), "sparse.*dense"),
    ],
)
def test_a_changed_model_is_rejected_on_submit_and_on_load(path, mutate, message):
    model = build_mlp()
    layout = get_layout(model)
    save_weights(model, layout.tensors, path)
    monitor = FrozenTensorMonitor(model, layout, None)
    mutate(model)
    with pytest.raises(ModelError, match=message):
        monitor.check_model()
    with pytest.raises(ModelError, match=message):
        load_weights(model, layout, path)


def test_sparse_and_meta_tensors_are_rejected_at_init():
    sparse = build_mlp()
    sparse[0].weight = nn.Parameter(torch.eye(4).to_sparse_csr())
    for model, message in ((sparse, "sparse"), (build_mlp().to("meta"), "meta device")):
        with pytest.raises(ModelError, match=f"'0.weight' is .*{message}"):
            get_layout(model)


@pytest.fixture
def monitored_model(path):
    model = build_mlp()
    model[0].requires_grad_(False)
    model.register_buffer("best_loss", torch.tensor(torch.inf))
    layout = get_layout(model)
    save_weights(model, layout.filter_by_role(TensorRole.FROZEN), path)
    return model, FrozenTensorMonitor(model, layout, path)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda layer: layer.weight.add_(1e-4),
        lambda layer: layer.weight.data[3, 1].neg_(),
        lambda layer: layer.weight.numpy().fill(torch.nan),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight.flip(0))),
    ],
)
def test_any_change_to_a_frozen_parameter_is_reported(monitored_model, mutate, caplog):
    model, monitor = monitored_model
    expected = deepcopy(model)
    mutate(model[0])
    with pytest.raises(ModelError, match=r"changed '0.weight', which the run holds frozen"):
        monitor.check_model()
    monitor.restore_tensors()
    assert "values are restored" in caplog.text
    assert_same_parameters(model, expected)


def test_requires_grad_and_adapter_rounding_are_not_changes(monitored_model, caplog):
    model, monitor = monitored_model
    expected, adapter = deepcopy(model), torch.randn(4, 4) / 4
    model[0].weight.add_(adapter).sub_(adapter)
    assert not torch.equal(model[0].weight, expected[0].weight)
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    monitor.check_model()
    assert_same_parameters(model, expected)
    assert not caplog.messages


def test_a_changed_non_finite_buffer_warns_once(monitored_model, caplog):
    model, monitor = monitored_model
    model.best_loss.fill_(0.5)
    monitor.check_model()
    monitor.check_model()
    assert ["'best_loss' changed" in message for message in caplog.messages] == [True]


def build_quantized_cnn(version):
    model = nn.Sequential(
        quantization.QuantStub(),
        *(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)),
    )
    model.qconfig = quantization.get_default_qat_qconfig("x86", version)
    return quantization.prepare_qat(quantization.fuse_modules_qat(model, ["1", "2", "3"]))


@pytest.mark.parametrize("version", [0, 1], ids=["unfused_observers", "fused_observers"])
def test_quantization_observers_survive_a_transfer_before_and_after_calibration(path, version):
    x = torch.randn(16, 1, 4, 4)
    data = torch.utils.data.TensorDataset(x, torch.arange(16) % 2)
    source, target = build_quantized_cnn(version), build_quantized_cnn(version)
    expected = deepcopy(source)
    resolve_task(DataContract(), source, data[:2])
    layout = get_layout(source)
    transfer_weights(source, target, path)
    assert all(tensor.isfinite().all() for tensor in load_file(path).values())
    assert not layout.filter_by_role(TensorRole.FROZEN)
    assert predict(target, x, CPU).isfinite().all()
    for model in (expected, target):
        train(model, data, TrainingSettings(batch_size=4), seed=0, device=CPU)
    torch.testing.assert_close(target.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert get_layout(target) == layout

    transfer_weights(target, source, path)
    assert torch.equal(predict(source, x, CPU), predict(expected, x, CPU))
    torch.testing.assert_close(source.state_dict(), expected.state_dict(), rtol=0, atol=0)

    invalid = load_file(path)
    invalid["0.activation_post_process.activation_post_process.min_val"].fill_(1e3)
    invalid["5.weight_fake_quant.zero_point"].fill_(1000)
    save_file(invalid, path.with_name("invalid"))
    load_weights(source, layout, path.with_name("invalid"))
    assert predict(source, x, CPU).isfinite().all()


def test_init_weights_fit_an_uncalibrated_quantized_model(path):
    for batch_count in (0, 1):
        source, target = build_quantized_cnn(1), build_quantized_cnn(1)
        for x in torch.randn(batch_count, 8, 1, 4, 4):
            source(x)
        save_file(source.state_dict(), path)
        load_checkpoint(target, path)
        assert_same_parameters(target, source)
        x = torch.randn(8, 1, 4, 4)
        assert torch.equal(predict(target, x, CPU), predict(source, x, CPU))
