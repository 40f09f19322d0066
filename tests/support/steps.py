"""Shows which native steps a model becomes, so that a test fails if a fusion never fires."""

from unittest import mock

from ortcore_cpu._lowering import Emitter
from tests.support.cpu import cpu_session


def step_names(source):
    with mock.patch.object(Emitter, "step", autospec=True, side_effect=Emitter.step) as step:
        cpu_session(source)
    return [call.args[1] for call in step.call_args_list]


def native_session(source):
    """A CPU session, which fails to load if any of its steps would be a NumPy kernel."""

    def refuse(emit, kernel, *_):
        raise AssertionError(f"{kernel} runs in NumPy")

    with mock.patch.object(Emitter, "numpy", refuse):
        return cpu_session(source)
