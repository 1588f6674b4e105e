"""Chooses which columns of the validation table become inputs, and logs why others do not."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from fedwarden_common.data.column_profile import ColumnProfile
from fedwarden_common.data.column_types import ColumnType
from fedwarden_common.data.contract import Column, normalize_name
from fedwarden_common.errors import DataError

log = logging.getLogger(__name__)

MAX_INFERRED_CATEGORIES = 100


def select_inputs(
    profiles: Iterable[ColumnProfile],
    types: Mapping[str, ColumnType],
    identifiers: Mapping[str, str],
    path: Path,
) -> tuple[tuple[Column, ...], tuple[str, ...]]:
    """Returns the input columns among `profiles`, and the names of the identifier columns.

    The stated `types` override `identifiers`, which maps a name to the reason. Raises
    `DataError` if no input remains, or a stated type does not suit its column in `path`.
    """
    columns, identifier_names, reasons = [], [], {}
    for profile in profiles:
        name, stated_type = profile.name, types.get(profile.name)
        if stated_type and stated_type.kind == "ignored":
            reasons[name] = "ignored (stated with --column)"
        elif stated_type and stated_type.kind != "identifier":
            columns.append(_create_stated_column(profile, stated_type, path))
        elif name in identifiers:
            identifier_names.append(name)
            reasons[name] = f"identifier ({identifiers[name]})"
        elif not profile.count_values():
            reasons[name] = "blank in every row"
        elif column := _infer_column(profile):
            columns.append(column)
        else:
            reasons[name] = f"free text, or more than {MAX_INFERRED_CATEGORIES} categories"
    if reasons:
        log.warning(
            "%s: these columns are not inputs. To override, add --column NAME=number or "
            "NAME=category; every client is sent a category's values.%s",
            path,
            "".join(f"\n  {name!r}: {reason}" for name, reason in reasons.items()),
        )
    if not columns:
        raise DataError(f"{path} has no column of numbers or categories to learn from.")
    return tuple(columns), tuple(identifier_names)


def _infer_column(profile: ColumnProfile) -> Column | None:
    if profile.is_numeric:
        return profile.create_numeric_column()
    # A rare value may identify one person, so it stays out of the contract.
    categories = profile.list_categories(min_row_count=2 if profile.row_count < 100 else 5)
    if profile.has_overflowed or len(categories) > MAX_INFERRED_CATEGORIES:
        return None
    counts = [
        (normalize_name(cell), count) for cell, count in profile.cell_counts.items() if cell.strip()
    ]
    covered_count = sum(count for name, count in counts if name in categories)
    if covered_count <= sum(count for _, count in counts) / 2:
        return None
    return profile.create_category_column(categories)


def _create_stated_column(profile: ColumnProfile, stated_type: ColumnType, path: Path) -> Column:
    if stated_type.categories:
        return profile.create_category_column(stated_type.categories)
    if not profile.count_values() or (stated_type.kind == "category" and profile.has_overflowed):
        raise DataError(
            f"The column {profile.name!r} of {path} has no values, or too many different ones, to "
            f"profile it as a {stated_type.kind}. List its categories, or state it as ignored."
        )
    if stated_type.kind == "number":
        return profile.create_numeric_column()
    return profile.create_category_column(profile.list_categories(min_row_count=1))
