import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwarden_common.data import csv_numbers, csv_rows
from fedwarden_common.data.contract import DataContract
from fedwarden_common.data.loading import describe, load, to_tensors
from fedwarden_common.errors import FedwardenError

CLEAN = """\
age,income,city,outcome
20,1000.5,Zürich,ill
30,2000.5,Oslo,well
40,3000.5,Zürich,well
50,4000.5,Oslo,ill
"""
STEPS = np.array([-3, -1, 1, 3]) / 5**0.5
EXPECTED = torch.tensor(np.column_stack([STEPS, STEPS, [0, 1, 0, 1], [1, 0, 1, 0]])).float()
EUROPEAN = CLEAN.replace(",", ";").replace("000.5", ".000,5")


@pytest.fixture
def write_csv(tmp_path):
    def save(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        EUROPEAN,
        "sep=;\n" + EUROPEAN,
        "Patients,,,\n,,,\n" + CLEAN + ",,,\n\nTotal,10002,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("40,", "age,income,city,outcome\n40,"),
        CLEAN.replace("1000.5", '"$1,000.50"'),
    ],
)
def test_spreadsheet_exports_load_like_a_clean_file(write_csv, content, monkeypatch):
    monkeypatch.setattr(csv_rows, "_CHUNK_ROWS", 3)
    contract = describe(write_csv(content))
    assert DataContract.model_validate_json(contract.model_dump_json()) == contract
    assert contract.columns[2].categories == ("oslo", "zürich")
    x, y = to_tensors(load(write_csv(content), contract))
    torch.testing.assert_close(x, EXPECTED)
    assert y.tolist() == [0, 1, 1, 0]


def test_client_uses_the_coordinators_order_statistics_and_classes(write_csv):
    contract = describe(write_csv(CLEAN))
    client = "OUTCOME,note,City,income,age\nWell,x,OSLO,,50\nwell,y,Bern,n/a,35\n"
    x, y = to_tensors(load(write_csv(client), contract))
    torch.testing.assert_close(x, torch.tensor([[3 / 5**0.5, 0, 1, 0], [0, 0, 0, 0]]))
    assert y.tolist() == [1, 1]


def test_contract_excludes_personal_data(write_csv):
    rows = [
        f"{n},{n * 7},Person {n % 5},note {n},{20 + n * n / 9},{'Ruritania' if n == 3 else 'Peru'},"
        + "ab"[n % 2]
        for n in range(30)
    ]
    header = ",PatientId,patient_name,remarks,body mass index,country,label"
    contract = describe(write_csv("\n".join([header, *rows])))
    assert [column.name for column in contract.columns] == ["body mass index", "country"]
    assert contract.columns[1].categories == ("peru",)


def test_continuous_label_gives_a_standardised_regression(write_csv):
    contract = describe(write_csv(CLEAN), label="Income")
    assert (contract.classes, contract.outputs, contract.label.mean) == (None, 1, 2500.5)
    torch.testing.assert_close(load(write_csv(CLEAN), contract).targets, EXPECTED[:, 1])


def test_integers_index_classes_only_in_a_given_order(write_csv):
    inferred_order = describe(write_csv(CLEAN))
    numeric_labels = write_csv(CLEAN.replace("well", "0").replace("ill", "1.0"))
    given_order = describe(numeric_labels, classes=["well", "ill"])
    assert load(numeric_labels, given_order).targets.tolist() == [1, 0, 0, 1]
    with pytest.raises(FedwardenError, match="does not have"):
        load(numeric_labels, inferred_order)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("income", "incom"), "no column 'income'.*Did you mean 'incom'"),
        (CLEAN.replace("2000.5", "#DIV/0!"), "line 3, column 'income': '#DIV/0!'"),
        (CLEAN.replace("2000.5", "1e300"), "line 3, column 'income'"),
        (CLEAN.replace("2000.5", "2,000.5"), "line 3: 5 cell"),
        (CLEAN.replace("Oslo,well", "Oslo,"), "line 3: the label 'outcome' is blank"),
        (CLEAN.replace("Oslo,well", 'Oslo,"well'), "line 3: a quote"),
        (CLEAN.replace("Zürich", "ZH").replace("Oslo", "OSL"), "4 of 4 values"),
        (CLEAN.replace("city", "Age"), "2 columns named 'age'"),
        (EUROPEAN.replace(",5", ""), "line 2.*'1.000' could have a decimal mark"),
        (CLEAN.partition("\n")[2], "not a header"),
        (CLEAN.partition("\n")[0], "no rows"),
        ("", "no table"),
        (b"PK\x03\x04\x00\x00\x81", "not text"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(write_csv, content, message):
    contract = describe(write_csv(CLEAN))
    with pytest.raises(FedwardenError, match=message):
        load(write_csv(content), contract)


def test_table_needs_the_coordinators_columns(write_csv):
    with pytest.raises(FedwardenError, match="--validation"):
        load(write_csv(CLEAN), DataContract())


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(-(10**11), 10**11), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_parse_in_any_locale(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    for mark in (marks[1], None):
        assert csv_numbers.parse_numbers([cell], mark)[0] == cents / 100
