"""Result tables, for the terminal, Markdown and JSON."""

from pydantic import BaseModel

from fedwarden_lab.simulation.results import ConfusionCounts, SimulationResult

MISSING = "not run"


class ResultTable(BaseModel):
    """A titled table of text cells, with notes below it."""

    title: str
    header: list[str]
    rows: list[list[str]] = []
    notes: list[str] = []

    def add_row(self, *cells: object) -> None:
        """Append a row of `cells`, padded with MISSING for runs that have no result yet."""
        self.rows.append([*map(str, cells), *[MISSING] * (len(self.header) - len(cells))])

    def to_markdown(self) -> str:
        """Return the table as a Markdown section."""
        rows = [self.header, ["---"] * len(self.header), *self.rows]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n\n".join([f"### {self.title}", "\n".join(lines), *self.notes]) + "\n"


def format_percent(fraction: float | None) -> str:
    """Return `fraction` as a percentage, or "-" for None."""
    return "-" if fraction is None else f"{fraction:.1%}"


def compute_accuracy_drop(result: SimulationResult, reference: SimulationResult) -> float:
    """Return the accuracy of `reference` minus that of `result`, in percentage points."""
    return 100 * ((reference.accuracy or 0) - (result.accuracy or 0))


def format_true_positives(flags: ConfusionCounts) -> str:
    """Return the flagged and total poisoned updates in `flags`, as "N of M"."""
    return f"{flags.tp} of {flags.tp + flags.fn}"


def format_false_positives(flags: ConfusionCounts) -> str:
    """Return the flagged and total honest updates in `flags`, as "N of M"."""
    return f"{flags.fp} of {flags.fp + flags.tn}"
