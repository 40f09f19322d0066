"""What commands print. Nothing given to these functions is read as markup."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ortcore._reports.text import printable, printable_lines

JSON_VERSION = 1

_UNLIMITED_WIDTH = 10_000


def plugins_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Wrap calls into plugins in this, so that what they print cannot corrupt JSON output."""
    return contextlib.redirect_stdout(sys.stderr)


def console(*, stderr: bool = False) -> Console:
    """Return a console without markup. Into a pipe or a file, it never folds a line."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED_WIDTH
    return made


def styled(thing: object, style: str = "") -> Text:
    return Text(printable(thing), style)


def say(message: object = "", style: str = "") -> None:
    console().print(Text(printable_lines(message), style), soft_wrap=True)


def complain(label: str, message: object, style: str = "bold red") -> None:
    text = Text.assemble((f"{label}: ", style), printable_lines(message))
    console(stderr=True).print(text, soft_wrap=True)


def print_table(
    title: str,
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    numeric: Collection[str] = (),
) -> None:
    """Print nothing if there are no rows. The columns named in `numeric` align to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
    for heading in headings:
        justify: Any = "right" if heading in numeric else "left"
        table.add_column(styled(heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else styled(cell) for cell in row))
    if table.row_count:
        say(title, "bold")
        console().print(table)
        say()


def print_json(document: Mapping[str, Any]) -> None:
    """Print strict, ASCII-only JSON, with a version field."""
    text = json.dumps({"version": JSON_VERSION, **document}, indent=2, allow_nan=False)
    sys.stdout.write(text + "\n")
