"""Every public callable, with each argument in turn replaced by things of the wrong type."""

import contextlib
import inspect
import logging
import operator
import re
from pathlib import Path

import numpy as np
import pytest

import ortcore
import ortcore.testing
from ortcore import InferenceSession, OrtError, RunOptions, SessionManager, SessionOptions
from tests.support.models import ramp, unary
from tests.support.public_calls import CALLS, things

STRANGER = object()
WRONG = [
    *(None, -1, 1 << 70, 1.5, "text", b"bytes", int),
    *(np.ones((2, 2)), np.array(1.5), np.array([STRANGER]), [np.ones(2)]),
    *([STRANGER], [None], [[1], [1, 2]], (1.5, "text"), {STRANGER: STRANGER}, {"x": STRANGER}),
]
TAKE_ANYTHING = {"owner", "user_data", "outputs_info"}
# The error is then not the call's own.
RIGHT_AFTER_ALL = {("to_tensor", type), ("provider", str), ("write_function", type)}
NAMED_AS = {"inputs": "inputs|Input 'x'"}

# ortcore makes these and callers only read them. The predictor is walked where Ray is installed.
NOT_CALLED = re.compile(
    r"(ModelMetadata|NodeArg|OrtEp\w+|OrtHardwareDevice|OrtSyncStream|SparseTensor)$"
    r"|(AllocatorStats|Explained\w+|Explanation|SetAside|Sparse\w+View|TransferCount)$"
    r"|backend\.(Backend\.|run$)|ray\."
)
# A right call of these needs a vendor's library, so they start from one that does not exist.
LIBRARY_CALLS = {
    "register_execution_provider_library": lambda: (None, "acme", "missing.so"),
    "unregister_execution_provider_library": lambda: (None, "acme"),
    "SessionManager.register_execution_provider_library": lambda: (
        (SessionManager(), "acme", "missing.so")
    ),
    "SessionManager.unregister_execution_provider_library": lambda: (SessionManager(), "acme"),
    "SessionOptions.register_custom_ops_library": lambda: (SessionOptions(), "missing.so"),
}


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(SessionManager, "_default", None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.collect", int)  # A full collection at each of many calls is slow.
    caplog.set_level(logging.getLogger("ortcore").level, "ortcore")


def error_of(action, *arguments):
    try:
        action(*arguments)
    except Exception as error:
        return error
    return None


def faults(name, attempt):
    """`attempt(wrong)` may succeed or raise an OrtError, which for a stranger must name `name`."""
    for wrong in WRONG:
        if (name, type(wrong)) in RIGHT_AFTER_ALL:
            continue
        if not isinstance(error := error_of(attempt, wrong), OrtError | None):
            yield f"{name}={' '.join(repr(wrong).split())} raised {error!r}"
    if name not in TAKE_ANYTHING:
        error = error_of(attempt, STRANGER)
        pattern = NAMED_AS.get(name, name.replace("_", "[_ ]"))
        if not isinstance(error, OrtError) or not re.search(pattern, str(error)):
            yield f"{name}=object() gave {error!r}"


def test_every_public_callable_that_takes_arguments_is_walked():
    snapshot = (Path(__file__).parent.parent / "generated/public_api.txt").read_text()
    pattern = r"^ortcore\.(?!errors|OrtError)([\w.]+?)(?:\.__init__)?\((?!self\)|(self, )?\*\w|\))"
    public = {match[1] for match in re.finditer(pattern, snapshot, re.MULTILINE)}
    assert {name for name in public if not NOT_CALLED.match(name)} == {*CALLS, *LIBRARY_CALLS}


@pytest.mark.parametrize("path", CALLS)
def test_a_wrong_argument_gets_an_error_of_ours_that_names_it(path):
    function, given = operator.attrgetter(path)(ortcore), things()
    signature = inspect.signature(function)

    def call(**replaced):
        target, *arguments = CALLS[path](given)
        bound = signature.bind(*([] if target is None else [target]), *arguments)
        bound.apply_defaults()
        bound.arguments.update(replaced)
        result = function(*bound.args, **bound.kwargs)
        if isinstance(result, contextlib.ContextDecorator):
            with result:
                pass

    call()
    names = [each for each in signature.parameters if each not in ("self", "kwargs")]
    found = [
        fault for name in names for fault in faults(name, lambda x, name=name: call(**{name: x}))
    ]
    assert not found, "\n".join(found)
    call()


@pytest.mark.parametrize("path", LIBRARY_CALLS)
def test_a_wrong_argument_that_names_a_library_gets_one_too(path):
    function = operator.attrgetter(path)(ortcore)
    signature = inspect.signature(function)

    def call(name, wrong):
        target, *arguments = LIBRARY_CALLS[path]()
        bound = signature.bind(*([] if target is None else [target]), *arguments)
        bound.arguments[name] = wrong
        function(*bound.args)

    names = [each for each in signature.parameters if each != "self"]
    found = [fault for name in names for fault in faults(name, lambda x, name=name: call(name, x))]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("kind", [SessionOptions, RunOptions])
def test_a_wrong_attribute_of_options_gets_one_too(kind):
    proto = unary("Neg")
    session = InferenceSession(proto)

    def use(name, wrong):
        setattr(options := kind(), name, wrong)
        if kind is SessionOptions:
            InferenceSession(proto, options).close()
        else:
            session.run(None, {"x": ramp(2)}, options)

    names = [name for name in dir(kind) if name[0] != "_" and not callable(getattr(kind, name))]
    found = [fault for name in names for fault in faults(name, lambda x, name=name: use(name, x))]
    assert not found, "\n".join(found)
