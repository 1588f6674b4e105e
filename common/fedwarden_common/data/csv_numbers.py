"""Parses numbers in the spreadsheet formats of any locale. An ambiguous one is never guessed."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from fedwarden_common.data.dataset import Array

MISSING_MARKERS = {
    *("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "(null)", "none"),
    *("?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "\\n"),
}
_CURRENCY = re.compile(r"[$€£¥₹]|^(?:USD|EUR|GBP|CHF)|(?:USD|EUR|GBP|CHF)$")
_ASCII_PUNCTUATION = str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}", "--'"
)
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{group}'\s]\d{{2,3}})*[{group}'\s]\d{{3}})"
        rf"(?:[{decimal_mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for decimal_mark, group in (".,", ",.")
}


def _parse_candidates(cell: str) -> dict[str, float]:
    """Returns the value of `cell` under each decimal mark with which it parses."""
    text = (
        _CURRENCY.sub("", unicodedata.normalize("NFKC", cell).strip())
        .translate(_ASCII_PUNCTUATION)
        .strip()
        .removeprefix("'")
    )
    factor = 1.0
    if text.startswith('="') and text.endswith('"'):  # how exports protect leading zeros
        text = text[2:-1]
    if text.startswith("(") and text.endswith(")"):
        text, factor = text[1:-1].strip(), -1.0
    elif text.endswith("-"):
        text, factor = text[:-1], -1.0
    if text.endswith("%"):
        text, factor = text[:-1].rstrip(), factor / 100
    candidates = {}
    for decimal_mark, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(text):
            with suppress(ValueError):
                candidates[decimal_mark] = factor * float(
                    re.sub(rf"[^\deE+{decimal_mark}-]", "", text).replace(",", ".")
                )
    return candidates


def is_number(cell: str) -> bool:
    """Returns whether `cell` parses as a number under either decimal mark."""
    return bool(_parse_candidates(cell))


def infer_decimal_mark(cells: Collection[str], delimiter: str) -> str | None:
    """Returns the decimal mark of the unambiguous numbers in `cells`, or None if undetermined."""
    decimal_marks: set[str] = set()
    for cell in cells:
        if ("," in cell or "." in cell) and len(candidates := _parse_candidates(cell)) == 1:
            decimal_marks.update(candidates)
    if not decimal_marks and delimiter != ";":
        return None if any("," in cell and is_number(cell) for cell in cells) else "."
    return decimal_marks.pop() if len(decimal_marks) == 1 else None


def parse_numbers(cells: Sequence[str], decimal_mark: str | None) -> Array:
    """Returns `cells` as float64: NaN for a missing value, and infinity for an invalid one."""
    with suppress(ValueError):
        joined = "".join(cells)
        if "_" not in joined and (decimal_mark == "." or "." not in joined):
            normalized_cells = (
                [cell.replace(",", ".") for cell in cells] if decimal_mark == "," else cells
            )
            return np.fromiter(map(float, normalized_cells), np.float64, len(cells))
    values = {cell: _parse_number(cell, decimal_mark) for cell in set(cells)}
    return np.array([values[cell] for cell in cells])


def _parse_number(cell: str, decimal_mark: str | None) -> float:
    if decimal_mark == "." and "_" not in cell:
        with suppress(ValueError):
            return float(cell)
    if cell.strip().casefold() in MISSING_MARKERS:
        return math.nan
    candidates = _parse_candidates(cell)
    if decimal_mark in candidates:
        return candidates[decimal_mark]
    values = set(candidates.values())
    return values.pop() if len(values) == 1 else math.inf
