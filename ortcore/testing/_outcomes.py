"""The exceptions with which a conformance case fails or is skipped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

LIKELY_CAUSE = " Likely cause: "


class Failure(AssertionError):
    """The provider is wrong. The message is shown without a traceback."""


class Skipped(Exception):
    """The provider lacks the feature that the case tests."""


class Unclaimed(Skipped):
    """The provider declined the case's model."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


@contextlib.contextmanager
def failure_context(circumstance: str) -> Iterator[None]:
    """Prefix `circumstance` to the message of any error raised inside the block."""
    try:
        yield
    except Failure as failure:
        raise Failure(f"{circumstance}: {failure}") from None
    except Exception as error:
        error.add_note(circumstance)
        raise
