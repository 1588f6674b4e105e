import csv
import uuid

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError

ROW_COUNT = 120
BASE = {"age": [20 + index * 7 % 53 for index in range(ROW_COUNT)], "label": ["no", "yes"] * 60}
NAMES = ["Ada Quill", "Bo O'Tarn", "Cy Vale-Orr", "Dr. Di Wren", "Yew, Ed", "Flo Zinc"]


@pytest.fixture
def write_table(tmp_path):
    def write(columns, header=True):
        columns = {name: values * (ROW_COUNT // len(values)) for name, values in columns.items()}
        with (tmp_path / "table.csv").open("w", newline="") as file:
            rows = zip(*columns.values(), strict=True)
            csv.writer(file).writerows([columns, *rows] if header else rows)
        return str(tmp_path / "table.csv")

    return write


@pytest.mark.parametrize(
    "columns",
    [
        {"age": [20, 31, 45], "job": ["clerk", "nurse"], "site": ["n", "s", "e"], "y": ["a", "b"]},
        {"job": ["clerk", "nurse", "cook"], "site": ["north", "south"], "y": list("abba" * 2)},
        {"a": [0, 5, 6], "b": [1, 3], "y": ["no", "yes", "no", "no"]},
    ],
)
def test_missing_header_is_rejected(write_table, columns):
    with pytest.raises(FedwardenError, match="not a header"):
        describe(write_table(columns, header=False))
    assert len(describe(write_table(columns)).columns) == len(columns) - 1


@pytest.mark.parametrize("marker", ["NA", "None", "#N/A", "?", "<NA>"])
def test_missing_marker_is_a_class_only_if_listed(write_table, marker):
    clean = describe(write_table(BASE))
    spec = write_table(BASE | {"label": ["no", "yes", marker]})
    for read in (lambda: describe(spec), lambda: load(spec, clean)):
        with pytest.raises(FedwardenError, match=r"line 4: the label .* marks a missing value"):
            read()
    contract = describe(spec, classes=[marker, "no", "yes"])
    assert load(spec, contract).targets[:3].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("values", "message"), [(["ill", "well", "well."], "2 spellings"), (["ok"], "only the value")]
)
def test_ambiguous_classes_are_rejected(write_table, values, message):
    with pytest.raises(FedwardenError, match=message):
        describe(write_table(BASE | {"label": values}))


def test_missing_label_in_an_array_is_rejected(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.eye(3), y=["a", "nan", "b"])
    with pytest.raises(FedwardenError, match="marks a missing value"):
        describe(str(tmp_path / "data.npz"))


def test_category_may_be_called_na(write_table):
    spec = write_table({"region": ["NA", "EU"], **BASE})
    contract = describe(spec)
    client = write_table({"region": ["NA"], **BASE})
    assert load(client, contract)[0][0][:2].tolist() == [0, 1]


@pytest.mark.parametrize("values", [[1.5, 2.5], ["icu", "ward"]])
@pytest.mark.parametrize("marker", ["", "NA"])
def test_blank_column_is_rejected_unless_sparse(write_table, caplog, values, marker):
    full = describe(write_table({"x": values, **BASE}))
    sparse = describe(write_table({"x": [*values, "", "", "", ""], **BASE}))
    spec = write_table({"x": [marker], **BASE})
    with pytest.raises(FedwardenError, match=r"All 120 rows .* are blank in 'x'"):
        load(spec, full)
    for contract in (sparse, full.model_copy(update={"format": 1})):
        assert not to_tensors(load(spec, contract))[0][:, 0].any()
    assert [column.name for column in describe(spec).columns] == ["age"]
    assert "'x': blank in every row" in caplog.text


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", [1007, 1014, 1021]),
        ("patientid", [1007, 1014, 1021]),
        ("Account No.", [55501, 55502]),
        ("MRN", ["kx", "qz"]),
        ("surgeon", ["quill", "wren"]),
        ("who", NAMES),
        ("who", [f"H-{4000 + index}" for index in range(6)]),
        ("who", [f"+44 20 7946 000{index}" for index in range(6)]),
        ("who", [str(uuid.UUID(int=2**127 + index)) for index in range(6)]),
        ("who", ["ada@example.org", "bo@example.org"]),
        ("who", [f"q{letter}x" for letter in "abcdefghijklmnopqrst"]),
    ],
)
def test_repeated_identifiers_stay_out_of_the_contract(write_table, caplog, name, values):
    spec = write_table({name: values, **BASE})
    contract = describe(spec)
    assert ([column.name for column in contract.columns], contract.identifiers) == (
        ["age"],
        (name,),
    )
    assert f"{name!r}: identifier (" in caplog.text
    overridden = describe(spec, columns={name: "category"})
    assert (overridden.columns[0].width, overridden.identifiers) == (len(values), ())


def test_alias_of_an_identifier_is_an_identifier(write_table):
    spec = write_table({"mrn": [3, 9, 4, 7, 1], "who": list("vwxyz"), **BASE})
    assert describe(spec).identifiers == ("mrn", "who")


def test_identifier_is_not_the_default_label(write_table):
    spec = write_table({"age": BASE["age"], "outcome": BASE["label"], "who": NAMES})
    with pytest.raises(FedwardenError, match="seems to be an identifier"):
        describe(spec)
    assert describe(spec, columns={"who": "identifier"}).label.name == "outcome"


def test_ordinary_columns_stay_inputs(write_table):
    columns = {
        "has_phone": ["yes", "no"],
        "paid": [3, 8, 20],
        "PT": [11, 13],
        "contact": ["cellular", "telephone"],
        "risk": ["High Risk", "Low Risk"],
        "band": ["10-19", "20-29", "30-39", "40-49", "50-59"],
        "premium": ["f 50-99", "f 100-199", "f 200-499", "f 500-999", "f 1000-4999", "f 0"],
        **BASE,
    }
    assert [column.name for column in describe(write_table(columns)).columns] == [*columns][:-1]


def test_stated_types_override_inferred_types(write_table):
    percentages = ["0%", "1 - 10%", "0%", "100%", "0%", "0%"]
    spec = write_table({"share": percentages, "ward": [7, 2], "q1": [1, 5], "q2": [2, 4], **BASE})
    columns = {"share": 'category:100%,1 - 10%,0%,"a,b"', "Ward": "category", "q*": "ignored"}
    contract = describe(spec, columns=columns | {"q2": "identifier"})
    assert contract.identifiers == ("q2",)
    client = write_table({"share": percentages, "ward": [7.0, 2.0], **BASE})
    inputs = to_tensors(load(client, contract))[0]
    assert inputs[:2, :-1].tolist() == [[0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0]]
    assert describe(write_table(BASE | {"label": [0, 1]}), columns={"label": "number"}).outputs == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"agee": "number"}, "Did you mean 'age'"),
        ({"age": "numbr"}, "Did you mean 'number'"),
        ({"age": "category:1,1.0"}, "distinct"),
        ({"age": "category:a,b"}, "not among the run's categories"),
        ({"label": "number"}, "'no' is not a finite number"),
    ],
)
def test_invalid_column_types_are_rejected(write_table, columns, message):
    with pytest.raises(FedwardenError, match=message):
        describe(write_table(BASE), columns=columns)


def test_parquet_reads_like_csv(write_table, tmp_path):
    columns = {
        "who": NAMES * 20,
        "dose": [1.234, None, 1e-7] * 40,
        "smoker": [True, False, None] * 40,
        **BASE,
    }
    table = pa.table(columns | {"label": pa.array(BASE["label"]).dictionary_encode()})
    path = tmp_path / "table.parquet"
    parquet.write_table(table.append_column("tags", [[["a"]] * ROW_COUNT]), path)
    spec = write_table(columns)
    contract = describe(spec)
    assert describe(str(path)) == contract
    actual, expected = (to_tensors(load(name, contract)) for name in (str(path), spec))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(FedwardenError, match="cannot be read as Parquet"):
        load(str(path), contract)


def test_unknown_categories_of_all_columns_take_one_warning(write_table, caplog):
    contract = describe(write_table({"ward": ["a", "b"], "diet": ["c", "d", "e"], **BASE}))
    columns = {"ward": ["a", "b", "a", "x"], "diet": ["c", "d", "y"], **BASE}
    load(write_table(columns), contract)
    (message,) = caplog.messages
    assert message.startswith("40 of 120 values in the column 'diet'")
    assert message.endswith("So do unknown values in 'ward'.")
