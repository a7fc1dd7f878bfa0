"""The console and the plain tables that all commands print to, within 100 columns."""

from collections.abc import Container

from rich.console import Console
from rich.table import Table

_MAX_WIDTH = 100


def console(stderr: bool = False) -> Console:
    """Markup is off, since names and paths come from users."""
    output = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    output.width = min(output.width, _MAX_WIDTH) if output.is_terminal else _MAX_WIDTH
    return output


def plain_table(*headings: str, right_aligned: Container[int] = ()) -> Table:
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for i, heading in enumerate(headings):
        table.add_column(
            heading, justify="right" if i in right_aligned else "left", overflow="fold"
        )
    return table
