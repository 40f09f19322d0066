"""The fuzzer's seeds: the small models that the CPU's tests run, saved if ORTCORE_CORPUS is set."""

import hashlib
import os
import pickle
from pathlib import Path

import numpy as np
import onnx

import ortcore

CORPUS = os.environ.get("ORTCORE_CORPUS")
LARGEST_NBYTES = 200_000
MOST_NODES = 24


class Recording(ortcore.InferenceSession):
    def __init__(self, proto, *arguments, **keywords):
        super().__init__(proto, *arguments, **keywords)
        self._seed = proto if isinstance(proto, onnx.ModelProto) else None

    def run(self, names, feed, *arguments):
        results = super().run(names, feed, *arguments)
        if self._seed is not None and all(type(each) is np.ndarray for each in feed.values()):
            record(self._seed, feed)
        self._seed = None
        return results


def record(proto, feed):
    """Keep one model for each combination of operators, attributes, ranks and types."""
    nodes = proto.graph.node
    nbytes = proto.ByteSize() + sum(each.nbytes for each in feed.values())
    if nbytes > LARGEST_NBYTES or not 0 < len(nodes) <= MOST_NODES:
        return
    kind = [(node.op_type, len(node.input), [a.name for a in node.attribute]) for node in nodes]
    kind.append([(each.dtype, each.ndim) for each in feed.values()])
    # Test files run side by side, so no two may write one seed.
    kind.append(os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[0])
    family = nodes[0].op_type if len(nodes) == 1 else f"to-{nodes[-1].op_type}"
    path = Path(CORPUS, family, hashlib.sha1(repr(kind).encode()).hexdigest()[:12])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps((proto.SerializeToString(), dict(feed))))
