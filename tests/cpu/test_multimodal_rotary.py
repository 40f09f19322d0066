"""MRotaryEmbedding, against onnxruntime and against NumPy."""

import numpy as np
import pytest

from ortcore.errors import InvalidArgument
from tests.support.contrib import assert_all_close, assert_as_onnxruntime, ours
from tests.support.cpu import sample

POSITIONS = sample((3, 2, 5), np.int64) % 11
TABLES = sample((11, 8), seed=1), sample((11, 8), seed=2)
SECTIONS = {"mrope_section": [3, 3, 2]}


@pytest.mark.parametrize(("layout", "streams"), [(0, "00011122"), (1, "01201201")])
def test_each_angle_takes_the_position_of_its_stream(layout, streams):
    x = sample((2, 3, 5, 16))
    rows = np.stack([POSITIONS[int(stream)] for stream in streams], -1)
    cosines, sines = (table[rows, np.arange(8)][:, None] for table in TABLES)
    a, b = np.split(x, 2, -1)
    want = np.concatenate([a * cosines - b * sines, b * cosines + a * sines], -1)
    got = ours("MRotaryEmbedding", x, POSITIONS, *TABLES, mrope_layout=layout, **SECTIONS)
    assert_all_close(got, [want])


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("sections", [[3, 3, 2], [5, 1, 2], [0, 7, 1]])
@pytest.mark.parametrize(
    ("width", "settings"),
    [(48, {}), (48, {"interleaved": 1, "scale": 1.5}), (72, {"rotary_embedding_dim": 16})],
)
def test_joined_heads(layout, sections, width, settings):
    settings = {**settings, "mrope_section": sections, "mrope_layout": layout, "num_heads": 3}
    assert_as_onnxruntime("MRotaryEmbedding", sample((2, 5, width)), POSITIONS, *TABLES, **settings)


@pytest.mark.parametrize(
    ("depth", "positions", "message"),
    [
        (16, POSITIONS + 11, "out of range for a table of 11"),
        (16, POSITIONS[0], "position_ids has the shape"),
        (12, POSITIONS, "mrope_section is"),
    ],
)
def test_operands_that_do_not_fit_are_refused(depth, positions, message):
    with pytest.raises(InvalidArgument, match=message):
        ours("MRotaryEmbedding", sample((2, 3, 5, depth)), positions, *TABLES, **SECTIONS)
