"""Finds the columns of a table that identify a person or a row.

A category's values are sent to every client and written into exports, so an ambiguous column is
excluded. The operator can override that by stating its type.
"""

import re
from collections.abc import Collection

from fedwarden_common.data.column_profile import ColumnProfile
from fedwarden_common.data.contract import normalize_name

_ROLES = (
    "patient|subject|subj|participant|person|customer|cust|client|user|member|employee|"
    "student|donor|doctor|physician|surgeon|nurse|clinician|provider|attending|owner|holder|"
    "cardholder|applicant|borrower|payee|beneficiary|guardian"
)
_RECORDS = (
    "record|case|encounter|admission|accession|account|acct|card|policy|claim|loan|transaction|"
    "sample|specimen|study|hospital|chart|serial|nhs|insurance|security|passport|licen[cs]e|tax|"
    "id|identity|phone|contact|row|pat|pt"
)
_KEY_NAME = re.compile(
    r"(.* )?(id|uid|uuid|guid|pid|identifier|mrn|ssn|iban|npi)( (hash|code|\d+))?|id .*"
    rf"|(.* )?({_ROLES}|{_RECORDS}) ?(id|no|nr|nbr|num|number|key|ref|#)"
    rf"|({_ROLES})( code)?|account|index|unnamed: \d+"
    r"|(.* )?((tele)?phone|mobile|fax|zip( ?code)?|post(al)? ?code|dob|date of birth|birth ?date)"
)
_PERSONAL_NAME = re.compile(
    rf"(.* )?((first|last|sur|fore|nick|full|family|given|{_ROLES})?names?|e?mail|address|street"
    rf"|initials|login|{_ROLES})( \d+)?|name of .*"
)
_NAME_PART = r"[A-ZÀ-Þ](?:[^\W\d_A-Z][\w'-]*|'\w+|\.)"
_PERSONAL_VALUES = {
    "e-mail addresses": re.compile(r".*\S@\S+\.\w.*"),
    "personal names": re.compile(rf"{_NAME_PART}(,? {_NAME_PART}){{1,3}}"),
    "serial numbers, dates or phone numbers": re.compile(
        r"[^\W\d]{0,12}[-_ #/+(]?(\d[-. ()/]*){4,}[^\W\d]?|(?=.*\d)[0-9A-Za-z_-]{16,}"
    ),
}
_NUMERIC_INTERVAL = re.compile(r"\D*(\d{1,2} ?- ?\d{1,3}|\d+[01] ?- ?\d+(00|9)|\d+ - \d+)\D*")
_FLAG_VALUES = {"0", "1", "0.0", "1.0", "y", "n", "yes", "no", "t", "f", "true", "false"}
_MAX_MATCHED_LENGTH = 100
# Two or three values in title case are more often "High Risk" and "Low Risk" than people.
_MIN_DISTINCT_COUNT = 5
_MIN_ROWS_PER_VALUE = 10


def find_identifiers(
    profiles: Collection[ColumnProfile], stated_names: Collection[str]
) -> dict[str, str]:
    """Returns the reason for each column of `profiles` that is an identifier, by name.

    `stated_names` are the columns that the operator has declared as identifiers.
    """
    reasons = dict.fromkeys(stated_names, "stated with --column")
    for profile in profiles:
        if profile.name not in reasons and (reason := _classify_column(profile)):
            reasons[profile.name] = reason
    keys = [profile for profile in profiles if profile.name in reasons]
    for profile in profiles:
        if profile.name not in reasons and not profile.is_numeric:
            for key in keys:
                if _is_one_to_one(profile, key):
                    reasons[profile.name] = f"it has one value for each {key.name!r}"
    return reasons


def _classify_column(profile: ColumnProfile) -> str | None:
    values = profile.count_values()
    if values.keys() <= _FLAG_VALUES:  # has_phone, is_member
        return None
    words = normalize_name(re.sub(r"[_.-]|(?<=[a-z])(?=[A-Z])", " ", profile.name))
    if _KEY_NAME.fullmatch(words) and (profile.is_integral or not profile.is_numeric):
        return "its name is that of an identifier"
    if profile.is_numeric:
        return "it numbers the rows" if profile.is_consecutive and profile.row_count >= 20 else None
    if _PERSONAL_NAME.fullmatch(words):
        return "its name is that of a personal detail"
    cells = [cell.strip()[:_MAX_MATCHED_LENGTH] for cell in profile.cell_counts if cell.strip()]
    for description, pattern in _PERSONAL_VALUES.items():
        matches = [c for c in cells if pattern.fullmatch(c) and not _NUMERIC_INTERVAL.fullmatch(c)]
        is_common = len(matches) >= _MIN_DISTINCT_COUNT and len(matches) >= 0.7 * len(cells)
        if is_common or (matches and description == "e-mail addresses"):
            return f"its values look like {description}"
    if len(values) >= 2 * _MIN_DISTINCT_COUNT and (
        profile.has_overflowed or values.total() < _MIN_ROWS_PER_VALUE * len(values)
    ):
        return f"its values occur in too few rows each ({len(values):,} different ones)"
    return None


def _is_one_to_one(first: ColumnProfile, second: ColumnProfile) -> bool:
    pairs = set(zip(first.cell_hashes, second.cell_hashes, strict=True))
    distinct_counts = {len(pairs), len(set(first.cell_hashes)), len(set(second.cell_hashes))}
    return len(distinct_counts) == 1 and len(pairs) >= _MIN_DISTINCT_COUNT
