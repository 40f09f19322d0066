"""Shows which native steps a model becomes, so that a test fails if a fusion never fires."""

from unittest import mock

from ortcore_cpu._lowering import Emitter
from tests.support.cpu import cpu_session


def step_names(source):
    with mock.patch.object(Emitter, "step", autospec=True, side_effect=Emitter.step) as step:
        cpu_session(source)
    return [call.args[1] for call in step.call_args_list]
