"""Building a sequence takes work in proportion to its length."""

import sys
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ortcore
from ortcore_cpu._sequence import SequenceVersion
from tests.support.text_models import parse


def loop(step):
    """A loop that runs `step` for each element `v` of x, to make the sequence `t` from `s`."""
    return f"""g (float[n] x) => (seq(float[]) y) <int64 first = {{0}}> {{
        count = Size(x)  none = SequenceEmpty()
        y = Loop(count, "", none) <body = l (int64 i, bool c, seq(float[]) s)
            => (bool d, seq(float[]) t) {{ d = Identity(c)  v = Gather(x, i)  {step} }}> }}"""


APPEND = loop("t = SequenceInsert(s, v)")
APPEND_IF = loop("""t = If(c) <then_branch = a () => (seq(float[]) p) { p = SequenceInsert(s, v) },
                             else_branch = b () => (seq(float[]) q) { q = Identity(s) }>""")
MAP = """g (float[n] x) => (seq(float[]) y) {
    items = SplitToSequence<keepdims=0>(x)
    y = SequenceMap(items) <body = each (float a) => (float b) { b = Abs(a) }> }"""
STACK = loop("p = SequenceInsert(s, v)  q = SequenceInsert(p, v)  t = SequenceErase(q)")
BY_LENGTH = loop("""n = SequenceLength(s)  p = SequenceInsert(s, v, n)
                    q = SequenceInsert(p, v, first)
                    w = SequenceAt(p, n)  r = SequenceErase(q, first)  u = SequenceErase(r)
                    t = SequenceInsert(u, w)""")
CPU, REFERENCE = "CPUExecutionProvider", "ReferenceExecutionProvider"


def count_calls(session, length):
    x, calls = np.arange(length, dtype=np.float32), 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        (y,) = session.run(None, {"x": x})
    finally:
        sys.setprofile(None)
    np.testing.assert_array_equal(y, x)
    return calls


@pytest.mark.parametrize(
    ("provider", "text"),
    [(CPU, text) for text in (APPEND, APPEND_IF, MAP, STACK, BY_LENGTH)]
    # The core runs the loops around this provider's nodes.
    + [(REFERENCE, text) for text in (APPEND, APPEND_IF, MAP)],
    ids=["append", "if", "map", "stack", "by length", "core append", "core if", "core map"],
)
def test_four_times_the_items_take_four_times_the_calls(provider, text):
    session = ortcore.InferenceSession(parse(text), providers=[provider])
    count_calls(session, 1)
    assert count_calls(session, 200) < 4.4 * count_calls(session, 50)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 99), st.booleans()), min_size=30))
def test_every_version_keeps_its_items(edits):
    versions = [(SequenceVersion([]), [])]
    for number, (age, place, erases) in enumerate(edits):
        version, items = versions[-1 if age < 10 else place % len(versions)]
        position = place % (len(items) + 1)
        if erases and position < len(items):
            versions.append(
                (version.edited(position, None), items[:position] + items[position + 1 :])
            )
        else:
            versions.append(
                (version.edited(position, number), [*items[:position], number, *items[position:]])
            )
    for version, items in versions:
        assert [version[index] for index in range(len(version))] == items == list(version)


def test_a_sliding_window_lets_go_of_what_it_erased():
    window = first = SequenceVersion([np.zeros(1)])
    references = []
    for _ in range(500):
        item = np.zeros(1)
        references.append(weakref.ref(item))
        window = window.edited(1, item).edited(0, None)
    assert len(first) == 1
    assert sum(reference() is not None for reference in references) < 20
