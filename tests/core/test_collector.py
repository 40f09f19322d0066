import gc

import pytest

from ortcore import InferenceSession, errors
from tests.support.models import unary
from tests.support.providers import TOY, Toy, manager_with


class Watcher(Toy):
    """Notes the collector's settings in mid-load, and then calls `meanwhile`."""

    def compile(self, partition, context):
        self.settings = gc.isenabled(), gc.get_threshold()[0]
        self.meanwhile()
        return super().compile(partition, context)


@pytest.fixture
def collector():
    threshold = gc.get_threshold()
    yield
    gc.set_threshold(*threshold)
    gc.enable()


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("threshold", [0, 123, 10**6])
def test_a_load_leaves_the_collector_as_it_was(collector, enabled, threshold):
    (gc.enable if enabled else gc.disable)()
    gc.set_threshold(threshold, 7, 8)
    toy = Watcher(meanwhile=lambda: InferenceSession(unary("Abs")))
    InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    with pytest.raises(errors.OrtError):
        InferenceSession(b"not a model")

    assert (gc.isenabled(), gc.get_threshold()) == (enabled, (threshold, 7, 8))
    assert (toy.settings[0], toy.settings[1] > threshold) == (enabled, threshold == 123)


def test_a_threshold_that_is_set_during_a_load_stays(collector):
    toy = Watcher(meanwhile=lambda: gc.set_threshold(55))
    InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(toy))
    assert gc.get_threshold()[0] == 55
