"""What commands print. Nothing given to these functions is read as markup."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ortcore._reports.text import printable, printable_lines

if TYPE_CHECKING:
    from rich.progress import Progress

JSON_VERSION = 1

_UNLIMITED_WIDTH = 10_000
_REDRAW_SECONDS = 0.25

_on_screen: list[Progress] = []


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
    # A progress line's console prints above that line.
    (_on_screen[0].console if _on_screen else console(stderr=True)).print(text, soft_wrap=True)


class ProgressLine:
    """Updates the line that `progress` shows. It does nothing if there is none."""

    def __init__(self, bar: Progress | None) -> None:
        self._bar = bar
        self._next_draw = 0.0

    def start(self, description: str, total: float | None = None) -> None:
        """Begin another stage of the work. Without a total, it has no percentage."""
        if self._bar is not None:
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(printable(description), total=total)
            self._bar.refresh()

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.advance(self._bar.task_ids[0])

    def update(self, done: float, **changes: Any) -> None:
        """Say how much is done. `changes` may have a new `description` and `total`."""
        if self._bar is not None and (now := time.monotonic()) >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            self._bar.update(self._bar.task_ids[0], completed=done, refresh=True, **changes)


@contextlib.contextmanager
def progress(
    description: str, total: float | None = None, *, timed: bool = False
) -> Iterator[ProgressLine]:
    """Show a line on stderr while the block lasts, if that is a terminal and has no such line yet.

    With `timed`, no thread redraws it, so it takes time only within calls to the `ProgressLine`.
    """
    screen = console(stderr=True)
    if _on_screen or not (sys.stderr.isatty() and screen.is_interactive):
        yield ProgressLine(None)
        return
    from rich import progress as columns

    bar = columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeElapsedColumn(),
        console=screen,
        auto_refresh=not timed,
        refresh_per_second=1 / _REDRAW_SECONDS,
        transient=True,
    )
    with bar:
        try:
            _on_screen.append(bar)
            line = ProgressLine(bar)
            line.start(description, total)
            yield line
        finally:
            _on_screen.clear()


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
