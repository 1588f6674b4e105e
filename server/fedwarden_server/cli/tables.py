"""Aligns text in columns, without rich, which would slow down `status` noticeably."""

from collections.abc import Iterator, Sequence

import typer

from fedwarden_common.log import escape_control_characters

_CELL_COLORS = {
    "trusted": "green",
    **dict.fromkeys(("suspect", "offline", "missed", "reinstated", "Warning"), "yellow"),
    **dict.fromkeys(("banned", "disconnected", "flagged", "retracted", "refused"), "red"),
}


def format_table(
    rows: Sequence[Sequence[str]], header: Sequence[str] | None = None
) -> Iterator[str]:
    """Yields one line for `header` and for each of `rows`, with control characters escaped.

    The last column is not padded, so a long value in it widens no other line.
    """
    all_rows = [header, *rows] if header else rows
    cells = [[escape_control_characters(cell) for cell in row] for row in all_rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] = 0
    for index, row in enumerate(cells):
        padded_cells = [
            (typer.style(cell, fg=_CELL_COLORS[cell]) if cell in _CELL_COLORS else cell)
            + " " * (width - len(cell))
            for cell, width in zip(row, widths, strict=True)
        ]
        line = "  ".join(padded_cells).rstrip()
        yield typer.style(line, dim=True) if header and index == 0 else line
