"""One table, in the terminal, Markdown, LaTeX and CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from mf_agents.experiments import escaping
from mf_agents.experiments.folder import write_text

LONGEST_WORD = 18
# None and NaN are empty cells.
Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    digits: int = 4

    def write(self, stem: Path) -> None:
        """As .csv, .md and .tex."""
        for suffix, text in ((".csv", self.csv()), (".md", self.markdown()), (".tex", self.latex())):
            write_text(stem.with_suffix(suffix), text)

    def csv(self) -> str:
        """With every digit of each number."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [escaping.spreadsheet(cell) if isinstance(cell, str) else _unless_nan(cell) for cell in row]
            for row in (self.header, *self.rows)
        )
        return text.getvalue()

    def markdown(self) -> str:
        header, *rows = self._cells(escaping.markdown, _number)
        rule = ["---:" if numeric else "---" for numeric in self._numeric()]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def latex(self) -> str:
        """A `tabular` with the rules of the booktabs package."""
        header, *rows = (" & ".join(row) + r" \\" for row in self._cells(escaping.latex, _latex_number))
        columns = "".join("r" if numeric else "l" for numeric in self._numeric())
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def show(self) -> None:
        header, *rows = self._cells(escaping.visible, _number)
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for place, (name, numeric) in enumerate(zip(header, self._numeric(), strict=True)):
            # In a narrow terminal, lines break between words, and within none but very long ones.
            words = [word for row in (header, *rows) for word in row[place].split()]
            width = min(max(map(len, words), default=0), LONGEST_WORD)
            table.add_column(
                Text(name), justify="right" if numeric else "left", overflow="fold", min_width=width
            )
        for row in rows:
            table.add_row(*map(Text, row))
        console = Console()
        if not console.is_terminal:
            console.width = 1_000
        if self.title:
            console.print(Text(escaping.visible(self.title), style="bold"))
        console.print(table, crop=False)
        console.print()

    def _numeric(self) -> list[bool]:
        return [
            any(isinstance(row[place], (int, float)) for row in self.rows)
            for place in range(len(self.header))
        ]

    def _cells(self, text: Callable[[str], str], number: Callable[[float, int], str]) -> Iterable[list[str]]:
        for row in (self.header, *self.rows):
            cells = map(_unless_nan, row)
            yield [
                "" if c is None else text(c) if isinstance(c, str) else number(c, self.digits) for c in cells
            ]


def _unless_nan(cell: Cell) -> Cell:
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _number(number: float, digits: int) -> str:
    whole = isinstance(number, int) or 10 ** (digits - 1) <= abs(number) < 1e9
    return f"{number:,.0f}" if whole else f"{number:.{digits}g}"


def _latex_number(number: float, digits: int) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", _number(number, digits))
    return "$" + text.replace(",", "{,}") + "$"
