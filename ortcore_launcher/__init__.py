"""The entry point of the `ortcore` command, and all that `ortcore exec` does.

It is a package of its own so that `exec` starts its program without importing ortcore or NumPy.
Even the standard library's larger modules are imported only by the functions that need them.
"""

from __future__ import annotations

import errno
import os
import sys

_STAND_IN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "ortcore/_compat/stand-in")


class LaunchError(Exception):
    """A command cannot be started."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def main() -> None:
    """Start a well-formed `exec` at once. The full command line does all else, errors included."""
    try:
        match sys.argv[1:]:
            case ["exec", "--no-reference", first, *rest] if not first.startswith("--"):
                launch([first, *rest], no_reference=True)
            case ["exec", first, *rest] if not first.startswith("--"):
                launch([first, *rest], no_reference=False)
    except (LaunchError, OSError):
        pass
    from ortcore._tools import cli

    cli.main()


def launch(command: list[str], *, no_reference: bool) -> None:
    """Replace this process by a script or a program, in which onnxruntime is the stand-in."""
    if command[0].startswith("-") and command[0][:2] not in ("-", "-m", "-c"):
        raise LaunchError(
            f"{command[0]} is not an option of `ortcore exec`. Give PROGRAM, SCRIPT, -m MODULE or "
            "-c CODE. Python's options go after its name, as in `ortcore exec python -u script.py`."
        )
    environment = dict(os.environ, ORT_DISABLE_TELEMETRY="1")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_STAND_IN, os.getenv("PYTHONPATH")]))
    if no_reference:
        environment["ORTCORE_DISABLE_REFERENCE_FALLBACK"] = "1"
    if (interpreter := _interpreter(command[0])) and not any(map(_is_python, interpreter)):
        command[0] = os.path.join(os.curdir, command[0])  # A shell script, even with no "./".
    if not _is_for_python(command[0]):
        _run_program(command, environment)
    os.execve(sys.executable, [sys.executable, *command], environment)


def _is_for_python(word: str) -> bool:
    """Whether it is an argument for our own interpreter, as opposed to a program."""
    if word.startswith("-") or word.endswith((".py", ".pyc", ".pyz")):
        return True
    if os.path.isfile(word):
        return os.sep not in word or not os.access(word, os.X_OK)
    return bool(word) and os.path.isfile(os.path.join(word, "__main__.py"))


def _is_python(program: str) -> bool:
    import re

    return bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(program)))


def _interpreter(path: str) -> list[str]:
    """Return the words of an executable script's #! line, or none for any other path."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK | os.X_OK):
        return []
    with open(path, "rb") as file:
        line = os.fsdecode(file.readline(4096))
    return line[2:].split() if line.startswith("#!") else []


def _run_program(command: list[str], environment: dict[str, str]) -> None:
    import shutil
    import signal
    import sysconfig

    if sys.prefix != sys.base_prefix:  # As if our virtual environment had been activated.
        folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
        environment["PATH"] = os.pathsep.join(folders)
    if _is_python(command[0]):
        _refuse_isolation(command[1:], "Leave it out")
    elif program := shutil.which(command[0], path=environment.get("PATH")):
        words = _interpreter(program)
        for index, word in enumerate(words):
            if _is_python(word):
                _refuse_isolation(
                    words[index + 1 :],
                    f"It is in the script's #! line. Run `ortcore exec {word} {program}`",
                )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which exec would keep.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (FileNotFoundError, ValueError):
        message = f"{command[0]!r} is neither a script nor a program on the PATH."
        raise LaunchError(message, 127) from None
    except OSError as error:
        if error.errno == errno.ENOEXEC and os.sep in command[0]:  # A script with no #! line.
            os.execve(sys.executable, [sys.executable, *command], environment)
        raise LaunchError(f"Cannot run {command[0]!r}: {error.strerror}.", 126) from None


def _refuse_isolation(arguments: list[str], remedy: str) -> None:
    """Python's -I and -E ignore PYTHONPATH, which would let the real package through unnoticed."""
    import re

    remaining = iter(arguments)
    for argument in remaining:
        if not (option := re.fullmatch("-([^-cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)):
            return
        flags, with_value, value = option.groups()
        if "I" in flags or "E" in flags:
            raise LaunchError(
                f"With {argument}, Python ignores PYTHONPATH, so ortcore could not stand in. "
                f"{remedy}, or call ortcore.install_as_onnxruntime() in the program."
            )
        if with_value in ("c", "m") or argument in ("-", "--"):
            return
        if with_value and not value:
            next(remaining, None)
