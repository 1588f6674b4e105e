import csv
import io
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from fedwarden_common.data import unlabelled
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError
from fedwarden_common.prediction.command import predict
from fedwarden_common.prediction.output import escape_formulas


def create_columns(row_count=60):
    indices = range(row_count)
    return {
        "surgery": [("partial", "none given", "total")[i % 3] for i in indices],
        "patient_id": [f"{i * 37 % 9973:05}" for i in indices],
        "age": [20 + i * 7 % 53 for i in indices],
        "cost": [1000 + i * 13 % 97 + 0.5 for i in indices],
        "label": [("no", "yes")[i % 4 == 0] for i in indices],
    }


def write_csv(columns, name="new.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return name


@pytest.fixture
def contract():
    return describe(write_csv(create_columns(), "train.csv"))


def compute_outputs(model, contract, name="train.csv"):
    return model(to_tensors(load(name, contract))[0]).double()


def assert_numbers(cells, expected):
    np.testing.assert_allclose(np.array(cells, float), expected, rtol=1e-5)


@pytest.mark.parametrize("form", ["no label", "blank labels", "parquet"])
def test_rows_keep_order_and_identifiers(contract, save_export, run_predict, monkeypatch, form):
    monkeypatch.setattr(unlabelled, "_BLOCK_CELL_COUNT", 20_000)
    model, columns = save_export(contract, task="binary"), create_columns(2100)
    expected = compute_outputs(model, contract, write_csv(columns)).softmax(1)
    columns = dict(reversed(columns.items())) | {"label": ["", "?", "maybe"] * 700}
    if form != "blank labels":
        del columns["label"]
    parquet.write_table(pa.table(columns), "new.parquet")
    result = run_predict("new.parquet" if form == "parquet" else write_csv(columns), keep=["AGE"])
    assert list(result) == ["patient_id", "age", "prediction", "probability_no", "probability_yes"]
    assert result["patient_id"] == columns["patient_id"]
    assert result["age"] == list(map(str, columns["age"]))
    assert result["prediction"] == [contract.classes[index] for index in expected.argmax(1)]
    assert_numbers(result["probability_yes"], expected[:, 1])


@pytest.mark.parametrize(
    "text",
    [
        "surgery,age,cost\ntotal,30,\n",
        "surgery;age;cost;label\ntotal;30,0;;\n",
        "Ward,7\nsurgery,age,cost,label\n" + "total,30,,\n" * 12,
    ],
)
def test_small_sparse_file_is_scored(contract, save_export, run_predict, caplog, text):
    model = save_export(contract)
    Path("new.csv").write_text(text)
    age = contract.columns[1]
    x = model[1].weight.new_tensor([[0, 0, 1, (30 - age.mean) / age.scale, 0]])
    result, row_count = run_predict("new.csv"), text.count("total")
    assert result["row"] == [str(index + 1) for index in range(row_count)]
    assert_numbers(result["probability_no"], model(x).softmax(1)[:, 0].repeat(row_count))
    assert "every row is blank in 'cost'" in caplog.text


def test_missing_identifiers_and_blank_rows_are_logged(contract, save_export, run_predict, caplog):
    save_export(contract)
    Path("new.csv").write_text("Patient,surgery,age,cost\n1,total,30,1000\n2,,n/a,\n3,,,\n")
    assert run_predict("new.csv")["row"] == ["1", "2", "3"]
    assert "none of the identifier columns 'patient_id'" in caplog.text
    assert "line 3: every input is blank" in caplog.text
    assert "(2 in all)" in caplog.text


def test_single_input_column(save_export, run_predict):
    contract = describe(write_csv({k: create_columns()[k] for k in ("age", "cost")}, "train.csv"))
    model = save_export(contract)
    expected = compute_outputs(model, contract)[:, 0] * contract.label.scale + contract.label.mean
    result = run_predict(write_csv({"age": create_columns()["age"]}))
    assert_numbers(result["prediction"], expected)


def test_unknown_categories_are_rejected_only_in_a_large_file(contract, save_export, run_predict):
    save_export(contract)
    assert (
        len(run_predict(write_csv(create_columns(3) | {"surgery": ["P"] * 3}))["prediction"]) == 3
    )
    previous = Path("out.csv").read_bytes()
    with pytest.raises(FedwardenError, match="Use these spellings"):
        run_predict(write_csv(create_columns(200) | {"surgery": ["P"] * 200}))
    assert Path("out.csv").read_bytes() == previous
    assert not list(Path().glob(".tmp*"))


@pytest.mark.parametrize("positive_class", [0, 1])
def test_balanced_scores_convert_to_risks(contract, save_export, run_predict, positive_class):
    save_export(contract, task="binary", balance_classes=True, positive_class=positive_class)
    name = contract.classes[positive_class]
    balanced = run_predict("train.csv")
    assert list(balanced)[2:] == ["balanced_score_no", "balanced_score_yes"]
    scores = np.array(balanced[f"balanced_score_{name}"], float)
    result = run_predict("train.csv", prevalence=0.1)
    assert result["prediction"] == balanced["prediction"]
    assert_numbers(result[f"probability_{name}"], scores / (scores + 9 * (1 - scores)))


def test_several_label_columns(save_export, run_predict):
    columns = create_columns() | {"fever": [0, 1, 1] * 20}
    contract = describe(write_csv(columns), label="label,fever")
    logits = compute_outputs(save_export(contract, task="multilabel"), contract, "new.csv")
    result = run_predict("new.csv")
    assert_numbers(result["probability_fever"], logits[:, 1].sigmoid())
    assert_numbers(result["prediction_label"], logits[:, 0] > 0)

    contract = describe("new.csv", label=["age", "cost"])
    outputs = compute_outputs(save_export(contract, task="regression"), contract, "new.csv")
    expected = outputs[:, 1] * np.std(columns["cost"]) + np.mean(columns["cost"])
    assert_numbers(run_predict("new.csv")["prediction_cost"], expected)


def test_stdout_is_safe_for_a_spreadsheet(contract, save_export, export_path, capfd):
    save_export(contract, classes=("=a", "-1"))
    identifiers = ["=1+1", "@x", "-5", "+A1", "007", 'Zoë "Z", 1']
    predict(export_path, write_csv(create_columns(6) | {"patient_id": identifiers}))
    rows = list(csv.DictReader(io.StringIO(capfd.readouterr().out)))
    expected = ["'=1+1", "'@x", "-5", "'+A1", "007", 'Zoë "Z", 1']
    assert [row["patient_id"] for row in rows] == expected
    assert {row["prediction"] for row in rows} <= {"'=a", "-1"}


@given(st.text("=+-@ \t\n1.eA(", max_size=6))
def test_only_numbers_keep_a_formula_prefix(cell):
    (escaped,) = escape_formulas([cell])
    assert escaped in (cell, f"'{cell}")
    if escaped.lstrip().startswith(tuple("=+-@")):
        assert not np.isnan(float(escaped))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": Path("train.csv")}, "would replace an input"),
        ({"output": Path("link.csv")}, "would replace an input"),
        ({"output": Path("model.safetensors")}, "would replace an input"),
        ({"keep": ["agee"]}, "no column 'agee'"),
        ({"prevalence": 6}, "not a fraction"),
        ({"prevalence": 0.1}, "trained with balanced classes"),
    ],
)
def test_invalid_options(contract, save_export, run_predict, options, message):
    save_export(contract, task="binary")
    Path("link.csv").symlink_to("train.csv")
    with pytest.raises(FedwardenError, match=message):
        run_predict("train.csv", **options)
    assert describe("train.csv") == contract


def test_memory_does_not_grow_with_rows(contract, save_export, export_path, monkeypatch):
    monkeypatch.setattr(unlabelled, "_BLOCK_CELL_COUNT", 10_000)
    monkeypatch.setattr("fedwarden_common.data.csv_rows._HEAD_BYTES", 1000)
    save_export(contract)
    peaks = []
    for row_count in (10, 2000, 10_000):  # the first call imports modules
        name = write_csv(create_columns(row_count))
        tracemalloc.start()
        predict(export_path, name, output=Path("out.csv"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
