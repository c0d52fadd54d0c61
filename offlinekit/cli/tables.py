"""Tables on standard output. No cell is read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from offlinekit.cli.terminal import plain

# In a pipe or a file, lines are not folded.
_UNFOLDED_WIDTH = 10_000


def console() -> Console:
    terminal = Console(markup=False, emoji=False, highlight=False)
    if not terminal.is_terminal:
        terminal.width = _UNFOLDED_WIDTH
    return terminal


def heading(title: str, rest: str = "") -> None:
    console().print(Text.assemble((plain(title), "bold"), plain(rest)))


def print_table(
    title: str,
    rows: Iterable[Sequence[object]],
    header: Sequence[str] = (),
    right: Iterable[int] = (),
) -> None:
    """Print a titled table, unless it has no rows. `right` lists the columns to align right."""
    cells = list(rows)
    if not cells:
        return
    table = Table(box=None, show_header=bool(header), header_style="dim", pad_edge=False)
    aligned = set(right)
    for index, name in enumerate(header or [""] * len(cells[0])):
        table.add_column(name, justify="right" if index in aligned else "left", overflow="fold")
    for row in cells:
        table.add_row(*(Text(plain(cell)) for cell in row))
    if title:
        console().print()
        heading(title)
    terminal = console()
    for segments in terminal.render_lines(Padding.indent(table, 2 if title else 0), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        terminal.print(line, soft_wrap=True)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value == round(value) and abs(value) < 1e15 else f"{value:,.5g}"
