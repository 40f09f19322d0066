"""Delivering Ctrl-C at every place where Python could."""

import dis
import sys

# The library's own frames count too: `contextlib`, `threading` and `weakref` are written in Python.
_WATCHED = (
    "ortcore",
    "contextlib",
    "threading",
    "weakref",
    "queue",
    "logging",
    "numpy._core._ufunc",
)


def _checks_signals(frame, event):
    """Whether Python handles signals at this call or native return."""
    code, at = frame.f_code.co_code, frame.f_lasti
    if event == "c_return":
        # Only Python 3.14 does so after `with` has called `__enter__`. Older ones report no call.
        return dis.opname[code[at - 2]] != "LOAD_SPECIAL" or sys.version_info < (3, 15)
    # A generator that is being closed is called too, but runs no instruction that checks. From
    # Python 3.13 on that looks the same as resuming it, so only its start counts there.
    is_start = code[at + 1] % 4 == 0
    return dis.opname[code[at]] == "RESUME" and (is_start or sys.version_info < (3, 13))


def _finalizers_caller(frame):
    """The module that set off the outermost finalizer around `frame`, or that `frame` is in."""
    caller = frame
    while frame.f_back is not None:
        if frame.f_code.co_name in ("__del__", "_clean_up", "_forget", "free", "close"):
            caller = frame.f_back
        frame = frame.f_back
    return caller.f_globals.get("__name__", "")


def interrupt_everywhere(
    action, check=lambda: None, prepare=tuple, watched=_WATCHED, by_caller=True
):
    """Call `action(*prepare())` once for each place where it can be interrupted, and do so there.

    Python handles signals as a Python function starts or resumes, and as a native one returns.
    The interrupt must reach the caller, and then `check` must pass. Returns the count of places.
    With `by_caller`, a place counts once for each function that calls the one that it is in.
    """
    visited, struck, callers = set(), [], []

    def interrupt(frame, event, _):
        if event != "c_return" and event != "call":
            return
        place = frame.f_code, frame.f_lasti, by_caller and frame.f_back and frame.f_back.f_code
        if place in visited or not frame.f_globals.get("__name__", "").startswith(watched):
            return
        if _checks_signals(frame, event):
            visited.add(place)
            struck.append(f"{event} in {frame.f_code.co_qualname}, line {frame.f_lineno}")
            callers[:] = [_finalizers_caller(frame)]
            raise KeyboardInterrupt

    action(*prepare())
    hook = sys.unraisablehook
    while True:
        arguments, arrived, printed = prepare(), False, []
        struck.clear()
        try:
            sys.unraisablehook = printed.append
            sys.setprofile(interrupt)
            action(*arguments)
            sys.setprofile(None)
        except KeyboardInterrupt:
            arrived = True
        finally:
            sys.setprofile(None)
            sys.unraisablehook = hook
        del arguments
        # Python can only print an interrupt that strikes as the test's own code drops an object.
        for error in printed:
            assert error.exc_type is KeyboardInterrupt, error
            assert not callers[0].startswith("ortcore"), f"The interrupt at the {struck} was lost."
        arrived |= bool(printed)
        printed.clear()
        error = None
        assert arrived == bool(struck), f"The interrupt at the {struck} was lost."
        try:
            check()
        except BaseException as error:
            error.add_note(f"After an interrupt at the {struck}.")
            raise
        if not struck:
            return len(visited)
