"""onnxruntime's logging settings, over the `logging` logger named "ortcore"."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, Protocol, TypeAlias

from ortcore._api.arguments import as_count
from ortcore._execution.results import describe_data
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import Data

LoggerCallback: TypeAlias = Callable[[int, str, str, str, str], object]

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_INHERITED = -1
_UNLOGGED = contextlib.nullcontext()

LOGGER = logging.getLogger("ortcore")


class LogOptions(Protocol):
    log_severity_level: int
    log_verbosity_level: int
    logid: str


class Log:
    """The log of a session or of a run. What its options leave unset comes from its parent."""

    default_verbosity = 0

    def __init__(self, options: LogOptions, parent: Log | None = None) -> None:
        self._level: int | None = parent._level if parent else None
        if options.log_severity_level != _INHERITED:
            self._level = _level_of(options.log_severity_level, "log_severity_level")
        inherited = parent.verbosity if parent else Log.default_verbosity
        self.verbosity: int = options.log_verbosity_level or inherited
        self._logid: str = options.logid or (parent._logid if parent else "")

    def wants(self, level: int) -> bool:
        if self._level is not None:
            return level >= self._level
        # `isEnabledFor` takes a lock that Ctrl-C can leave held, so it is asked last.
        return level >= LOGGER.getEffectiveLevel() and LOGGER.isEnabledFor(level)

    def write(self, level: int, message: str, with_traceback: bool = False) -> None:
        if not self.wants(level):
            return
        file, line, _, _ = LOGGER.findCaller(stacklevel=2)
        record = LOGGER.makeRecord(
            LOGGER.name,
            level,
            file,
            line,
            f"[{self._logid}] {message}" if self._logid else message,
            (),
            sys.exc_info() if with_traceback else None,
            extra={"logid": self._logid},
        )
        if LOGGER.hasHandlers():
            LOGGER.handle(record)
        else:
            # `logging`'s own last resort would drop all that is below a warning.
            text = logging.Formatter("%(levelname)s %(name)s: %(message)s").format(record)
            print(text, file=sys.stderr)


def logs_runs(options: LogOptions) -> bool:
    """Whether a run's own options set a severity, which is what makes a run log."""
    return options.log_severity_level != _INHERITED


def logged_run(
    options: LogOptions, session_log: Log, inputs: Mapping[str, Data]
) -> contextlib.AbstractContextManager[None]:
    """Return a context for a run, which logs it if `logs_runs`."""
    return _logging_run(Log(options, session_log), inputs) if logs_runs(options) else _UNLOGGED


@contextlib.contextmanager
def _logging_run(log: Log, inputs: Mapping[str, Data]) -> Iterator[None]:
    fed = ", ".join(f"{name!r} {describe_data(data)}" for name, data in inputs.items())
    log.write(logging.DEBUG, f"Running on {fed or 'no inputs'}.")
    start = time.perf_counter()
    yield
    log.write(logging.INFO, f"Ran in {(time.perf_counter() - start) * 1000:.3f} ms.")


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the logger "ortcore": 0 verbose, 1 info, 2 warning, 3 error, 4 fatal."""
    LOGGER.setLevel(_level_of(severity, "The severity"))


def set_default_logger_verbosity(verbosity: int) -> None:
    """Set the verbosity. From 1, sessions at severity 0 log each node's provider."""
    Log.default_verbosity = as_count(verbosity, "The verbosity")


def set_default_logger_callback(callback: LoggerCallback | None, severity: int = 2) -> None:
    """Call `callback(severity, category, logid, code_location, message)` for each record.

    None removes the callback, and leaves the severity as it is.
    """
    level = _level_of(severity, "The severity")
    if callback is not None and not callable(callback):
        raise InvalidType(f"The callback is {callback!r}, but must be a function or None.")
    for handler in [each for each in LOGGER.handlers if isinstance(each, _CallbackHandler)]:
        LOGGER.removeHandler(handler)
    if callback is not None:
        LOGGER.addHandler(_CallbackHandler(callback))
        LOGGER.setLevel(level)


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: LoggerCallback) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        severity = sum(record.levelno >= level for level in _LEVELS[1:])
        logid, location = getattr(record, "logid", ""), f"{record.filename}:{record.lineno}"
        try:
            self._callback(severity, record.name, logid, location, self.format(record))
        except Exception:
            self.handleError(record)


def _level_of(severity: Any, subject: str) -> int:
    if not isinstance(severity, Integral) or not 0 <= int(severity) < len(_LEVELS):
        raise InvalidArgument(
            f"{subject} is {severity!r}, but must be 0 (verbose), 1 (info), 2 (warning), "
            "3 (error) or 4 (fatal)."
        )
    return _LEVELS[int(severity)]
