"""Writes synthetic admissions of five hospitals, of which about 6% end in a readmission."""

import csv
import itertools
import math
import random
from pathlib import Path

COLUMNS = ["patient_id", "age", "creatinine", "stay_days", "admissions", "ward", "readmitted"]
WARD_RISKS = {"cardiology": 0.5, "medicine": 0.0, "oncology": 0.9, "surgery": -0.6}
# For each site: its number of training rows, and the mean age of its patients.
SITES = {
    "north": (4000, 62),
    "south": (2000, 68),
    "east": (1200, 55),
    "west": (700, 72),
    "island": (400, 60),
}

serial_numbers = itertools.count(100_000)


def generate_row(mean_age: float, decimal_mark: str) -> dict[str, object]:
    """Returns one random row, with `decimal_mark` in its numbers."""
    age, creatinine = random.gauss(mean_age, 12), random.lognormvariate(0, 0.3)
    stay_days, admissions = 1 + int(random.expovariate(1 / 4)), int(random.expovariate(1))
    ward = random.choice(list(WARD_RISKS))
    log_odds = -4.8 + (age - 62) / 18 + 2.2 * abs(creatinine - 1) + 0.7 * admissions
    log_odds += stay_days / 15 + WARD_RISKS[ward]
    return {
        "patient_id": f"P{next(serial_numbers)}",
        "age": round(age),
        "creatinine": f"{creatinine:.2f}".replace(".", decimal_mark),
        "stay_days": stay_days,
        "admissions": admissions,
        "ward": ward,
        "readmitted": "yes" if random.random() < 1 / (1 + math.exp(-log_odds)) else "no",
    }


def write_table(name: str, row_count: int, mean_age: float, columns: list[str] = COLUMNS) -> None:
    """Writes `name`.csv. The south uses semicolons, decimal commas and another column order."""
    is_south = name.startswith("south")
    columns, delimiter, decimal_mark = (columns[::-1], *";,") if is_south else (columns, *",.")
    with Path(f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(generate_row(mean_age, decimal_mark) for _ in range(row_count))


random.seed(0)
for site, (row_count, mean_age) in SITES.items():
    write_table(site, row_count, mean_age)
    write_table(f"{site}-test", row_count // 2, mean_age)
write_table("validation", 3000, 63)
write_table("new", 500, 63, COLUMNS[:-1])
