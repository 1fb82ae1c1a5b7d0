"""Results in the terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from feint.cli.arguments import is_leader
from feint.report import Table, views
from feint.runs.run import REPORT


def show_run(summary: dict[str, Any], folder: Path | None) -> None:
    show(views.main_tables(summary), summary["findings"], folder, views.verdicts(summary))


def show_epoch(epoch: dict[str, float]) -> None:
    cells = zip(views.EPOCH_HEADER, views.epoch_row(epoch), strict=True)
    _console().print("  ".join(f"{heading.lower()} {cell}" for heading, cell in cells))


def show(
    tables: Sequence[Table],
    findings: Sequence[str],
    folder: Path | None,
    verdicts: Sequence[views.Verdict] = (),
) -> None:
    console = _console()
    for table in tables:
        grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
        for at, heading in enumerate(table.header):
            justify = "left" if at < table.labels else "right"
            grid.add_column(heading, justify=justify, overflow="fold")  # type: ignore[arg-type]
        for row in table.rows:
            grid.add_row(*row)
        console.print(table.title, style="bold")
        console.print(grid)
    for verdict in verdicts:
        line = f"{verdict.label}: ", (verdict.value, "bold"), (f"  ({verdict.detail})", "dim")
        console.print(Text.assemble(*line), soft_wrap=True)
    for finding in findings:
        console.print(Text.assemble(("Finding: ", "bold yellow"), finding), soft_wrap=True)
    if folder:
        console.print(f"Report: {folder / REPORT}", soft_wrap=True)


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False, quiet=not is_leader())
    if not console.is_terminal:  # a log has no edge to wrap at
        console.width = 200
    return console
