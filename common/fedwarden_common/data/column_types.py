"""The column types that an operator states with `--column NAME=TYPE`."""

import csv
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fedwarden_common.data.contract import normalize_name
from fedwarden_common.data.labels import get_class_key
from fedwarden_common.errors import ConfigurationError, suggest_choice, validate_choice

KINDS = ("number", "category", "identifier", "ignored")


@dataclass(frozen=True)
class ColumnType:
    """A `kind` from `KINDS`, and the ordered `categories` if the operator listed them."""

    kind: str
    categories: tuple[str, ...] | None = None


def parse_column_type(text: str) -> ColumnType:
    """Parses `text`: a kind, or `category:` followed by a CSV row.

    Raises `ConfigurationError` if it is invalid.
    """
    kind, separator, values = text.partition(":")
    kind = validate_choice("column type", kind.strip(), KINDS)
    if not separator:
        return ColumnType(kind)
    row = next(csv.reader([" ".join(values.splitlines())], skipinitialspace=True))
    categories = tuple(value.strip() for value in row)
    is_distinct = len(set(map(get_class_key, categories))) == len(categories)
    if kind != "category" or not (categories and all(categories) and is_distinct):
        raise ConfigurationError(
            f"The column type {text!r} is invalid. Only `category` takes a list, whose values "
            "are distinct and not empty, as in category:low,high."
        )
    return ColumnType(kind, categories)


def resolve_column_types(
    statements: Mapping[str, str], names: Collection[str], source_name: str
) -> dict[str, ColumnType]:
    """Returns the stated type of each column in `names` that has one.

    A key of `statements` is a column's name or else a glob pattern; a later one overrides an
    earlier one. Raises `ConfigurationError` if a key matches no column.
    """
    types: dict[str, ColumnType] = {}
    for key, text in statements.items():
        matches = [name for name in names if normalize_name(name) == normalize_name(key)]
        matches = matches or [
            name for name in names if fnmatchcase(normalize_name(name), normalize_name(key))
        ]
        if not matches:
            raise ConfigurationError(
                f"{source_name} has no column {key!r}. {suggest_choice(key, names)}"
            )
        types |= dict.fromkeys(matches, parse_column_type(text))
    return types
