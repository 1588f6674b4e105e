import grpc
import pytest
from torch import nn
from torch.ao.quantization import MinMaxObserver

from fedwarden_common.data.contract import DataContract
from fedwarden_proto.v1 import federation_pb2 as pb
from support.harness import TIMEOUT_SECONDS, create_run_directory, wait_until


def test_a_client_is_told_which_required_capabilities_it_lacks(new_run):
    contract = DataContract(requires=("value_range", "tasks"))
    run = new_run(contract=contract, run={"min_clients": 1}).serve()
    stub = run.connect(run.enrol_client("a"), watch=False).stub
    for capabilities, missing in (([], "value_range, tasks"), (["tasks", "new"], "value_range")):
        for call in (
            stub.Describe.future(pb.DescribeRequest(capabilities=capabilities)),
            stub.Watch(pb.Hello(capabilities=capabilities)),
        ):
            assert call.code() is grpc.StatusCode.FAILED_PRECONDITION
            assert f"this run requires {missing}, which" in call.details()
    assert wait_until(lambda: run.read_log("client.outdated"))[0]["client"] == "a"
    assert not run.read_log("client.connected")
    description = stub.Describe(pb.DescribeRequest(capabilities=contract.requires))
    assert DataContract.model_validate_json(description.data_contract) == contract


def test_a_client_without_capabilities_trains_and_is_offered_no_evaluation(new_run):
    run = new_run(run={"min_clients": 1, "rounds": 2}).serve()
    client = run.connect(run.enrol_client("a"), watch=False)
    client.stub.Describe(pb.DescribeRequest())
    for directive in client.stub.Watch(pb.Hello(), timeout=TIMEOUT_SECONDS):
        assert not directive.evaluations and not directive.HasField("final_evaluation")
        if directive.finished:
            break
        if directive.HasField("assignment"):
            client.upload(directive.assignment.round, client.download(directive.assignment.model))
    assert client.download(directive.final_model)


@pytest.mark.parametrize(
    ("build_model", "expected"),
    [
        (nn.DataParallel, ()),
        (lambda layer: nn.Sequential(nn.DataParallel(layer)), ("wrapped_submodules",)),
        (lambda layer: nn.Sequential(layer, MinMaxObserver()), ("quantization_observers",)),
    ],
)
def test_a_run_requires_what_its_model_needs(tmp_path, build_model, expected):
    directory = create_run_directory(tmp_path, build_model(nn.Linear(2, 2)))
    assert directory.manifest.contract.requires == expected
