import pytest
import torch
from torch import nn

from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_common.evaluation import evaluate
from fedwarden_common.tasks import RegressionTask

TABLE = """kind,"rash, arm",fever,cough,grade,dose
total,1,Yes,TRUE,1,0.5
partial,0.0,no,false,2,10.5
partial,1,no,True,3,20.5
total,0,yes,False,2,10.5
"""


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    return str(tmp_path / "table.csv")


@pytest.mark.parametrize("label", [["rash, arm", "fever,Cough"], '"rash, arm", fever,cough'])
def test_flag_columns_become_multi_hot_targets(spec, label):
    contract = describe(spec, label=label)
    assert contract.classes == ("rash, arm", "fever", "cough")
    assert [column.name for column in contract.columns] == ["kind", "grade", "dose"]
    assert load(spec, contract).targets.tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 1], [0, 1, 0]]


def test_regression_errors_are_in_each_column_s_units(spec):
    contract = describe(spec, label="grade,dose")
    dataset, model = load(spec, contract), nn.Linear(contract.input_shape[0], 2)
    torch.testing.assert_close(to_tensors(dataset)[1].std(0, correction=0), torch.ones(2))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)  # predicts each column's mean
    metrics = evaluate(model, RegressionTask(contract), dataset, torch.device("cpu"))
    assert (metrics["mae"], metrics["r2"]) == pytest.approx((22 / 8, 0))


@pytest.mark.parametrize(
    ("label", "options", "expected"),
    [
        ("rash, arm", {"task": "regression"}, None),
        ("grade", {"task": "regression", "columns": {"grade": "category"}}, None),
        ("dose", {"task": "classification"}, ("0.5", "10.5", "20.5")),
        ("rash, arm", {"task": "binary", "columns": {"r*": "number"}}, ("0", "1")),
        ("fever", {"task": "multilabel"}, ("fever",)),
    ],
)
def test_task_decides_how_the_label_is_read(spec, label, options, expected):
    contract = describe(spec, label=label, **options)
    assert contract.classes == expected
    assert load(spec, contract).targets.is_floating_point() == (expected is None)


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("fever,grade", {}, "line 3, column 'grade': '2' is not 0 or 1"),
        ("fever,cough", {"task": "binary"}, "--task binary does not apply"),
        ("fever,cough", {"classes": ["a", "b"]}, "--classes does not apply"),
        ("fever,cough", {"task": "regression"}, "'Yes' is not a finite number"),
        ("fever,couhg", {}, "no column 'couhg'"),
    ],
)
def test_invalid_labels(spec, label, options, message):
    with pytest.raises(FedwardenError, match=message):
        load(spec, describe(spec, label=label, **options))
