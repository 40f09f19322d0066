"""Printing Markdown tables."""

from collections.abc import Sequence

import numpy as np


def with_spread(samples: Sequence[float], digits: int = 2) -> str:
    low, median, high = np.percentile(samples, [25, 50, 75])
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
