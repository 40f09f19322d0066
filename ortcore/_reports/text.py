"""Names, sizes and times as plain text."""

from __future__ import annotations


def printable(thing: object) -> str:
    """Return one line in which control characters and the like show as Python's escapes."""
    text = str(thing)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(thing: object) -> str:
    """As `printable`, for a message that may have several lines."""
    return "\n".join(map(printable, str(thing).split("\n")))


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_bytes(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def short_name(provider: str) -> str:
    """Return a provider's name without "ExecutionProvider"."""
    return provider.replace("ExecutionProvider", "") or provider
