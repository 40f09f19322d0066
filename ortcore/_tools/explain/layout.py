"""A layered layout, from top to bottom, that keeps a graph's longest chains of boxes straight.

Networks are tall and narrow, so boxes are not ordered within rows to minimise crossings. Each chain
takes the free column that is nearest to its neighbours, and then so does each long edge. The time
is about linear in the size of the graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

ROW_GAP = 26

_CELL = 12  # Columns are found on a grid, in which a row's used cells are the bits of an integer.
_MAX_TRUNKS = 24  # In the mean row. The longest edges beyond that are left out.


@dataclass(frozen=True, slots=True)
class Layout:
    width: int
    height: int
    centres: Sequence[int]
    """The x of the middle of each box."""
    rows: Sequence[int]
    """The row of each box."""
    tops: Sequence[int]
    """The y of each row, and of one past the last."""
    readers: Sequence[Sequence[int]]
    """The boxes that read each box."""
    trunks: dict[int, int]
    """For a box, the x along which its edges pass the rows between their ends."""


def lay_out(sizes: Sequence[tuple[int, int]], sources: Sequence[Sequence[int]]) -> Layout:
    """Place boxes of these widths and heights. Each reads its `sources`, which come before it."""
    if not sizes:
        return Layout(0, 0, [], [], [0], [], {})
    readers: list[list[int]] = [[] for _ in sizes]
    for box, read in enumerate(sources):
        for source in read:
            readers[source].append(box)
    rows = _rows(sources, readers)
    reaches = [width // (2 * _CELL) + 1 for width, _ in sizes]
    heights, cells = [0] * (max(rows) + 1), [0] * (max(rows) + 1)
    for row, reach, (_, height) in zip(rows, reaches, sizes, strict=True):
        heights[row] = max(heights[row], height)
        cells[row] += 2 * reach + 1

    grid, columns = _Grid(len(heights)), dict[int, int]()
    middle = max(cells)
    for chain in _chains(rows, sources, readers):
        near = [columns[n] for box in chain for n in (*sources[box], *readers[box]) if n in columns]
        wanted = median_low(near) if near else middle
        columns |= dict.fromkeys(chain, grid.take({rows[b]: reaches[b] for b in chain}, wanted))

    passed = {
        box: range(rows[box] + 1, max(rows[reader] for reader in each))
        for box, each in enumerate(readers)
        if each
    }
    trunks, budget = {}, _MAX_TRUNKS * len(sizes)
    for box, span in sorted(passed.items(), key=lambda item: len(item[1])):
        if span and (budget := budget - len(span)) >= 0:
            trunks[box] = grid.take(dict.fromkeys(span, 0), columns[box])

    left = min([*(columns[box] - reach for box, reach in enumerate(reaches)), *trunks.values()])
    right = max([*(columns[box] + reach for box, reach in enumerate(reaches)), *trunks.values()])
    tops = [0]
    for height in heights:
        tops.append(tops[-1] + height + ROW_GAP)
    return Layout(
        width=(right - left) * _CELL,
        height=tops[-1] - ROW_GAP,
        centres=[(columns[box] - left) * _CELL for box in range(len(sizes))],
        rows=rows,
        tops=tops,
        readers=readers,
        trunks={box: (column - left) * _CELL for box, column in trunks.items()},
    )


def _rows(sources: Sequence[Sequence[int]], readers: Sequence[Sequence[int]]) -> list[int]:
    """A box that nothing reads comes as early as it can, and any other just before its readers."""
    rows: list[int] = []
    for read in sources:
        rows.append(max((rows[source] + 1 for source in read), default=0))
    for box in reversed(range(len(rows))):
        rows[box] = min((rows[reader] - 1 for reader in readers[box]), default=rows[box])
    return rows


def _chains(
    rows: Sequence[int], sources: Sequence[Sequence[int]], readers: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Divide the boxes into paths that go down one row at a time, the longest first."""
    below = [0] * len(rows)
    for box in reversed(range(len(rows))):
        below[box] = max((below[reader] + 1 for reader in readers[box]), default=0)
    ending_at: dict[int, list[int]] = {}
    for box in sorted(range(len(rows)), key=lambda box: (rows[box], -below[box])):
        ends = [each for each in sources[box] if each in ending_at and rows[each] == rows[box] - 1]
        chain = ending_at.pop(max(ends, key=lambda end: len(ending_at[end]))) if ends else []
        chain.append(box)
        ending_at[box] = chain
    return sorted(ending_at.values(), key=len, reverse=True)


class _Grid:
    def __init__(self, rows: int) -> None:
        self._used = [0] * rows

    def take(self, reaches: dict[int, int], wanted: int) -> int:
        """Return the column nearest `wanted` with so many cells free on each side, in each row."""
        by_reach: dict[int, int] = {}
        for row, reach in reaches.items():
            by_reach[reach] = by_reach.get(reach, 0) | self._used[row]
        blocked = (1 << max(by_reach)) - 1
        for reach, used in by_reach.items():
            for shift in range(reach + 1):
                blocked |= used << shift | used >> shift
        after = blocked >> wanted
        right = wanted + (~after & (after + 1)).bit_length() - 1
        left = (~blocked & ((1 << wanted) - 1)).bit_length() - 1
        column = left if left >= 0 and wanted - left < right - wanted else right
        for row, reach in reaches.items():
            self._used[row] |= ((1 << 2 * reach + 1) - 1) << column - reach
        return column
