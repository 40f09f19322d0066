"""Runs parts of a model on the provider under test, with inputs from the trusted provider."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ortcore import GraphOptimizationLevel, InferenceSession, SessionManager, SessionOptions
from ortcore._discovery.validation import tolerance_fault
from ortcore._planning.float16_range import fits_float16
from ortcore._planning.per_shape import PerShapeProgram
from ortcore._planning.plan import ProgramStep
from ortcore._planning.subgraphs import subgraph
from ortcore._tools.diff.distance import FLOAT16_TOLERANCE, Distance, distance, epsilon
from ortcore.errors import DeviceLost, EPFail, FallbackWarning, InvalidArgument, OrtError
from ortcore_providers import OPSET, Graph, Node, Value, to_onnx

if TYPE_CHECKING:
    import onnx

ProviderChoice: TypeAlias = tuple[str, Mapping[str, str]]
"""A provider's name and options."""
Known: TypeAlias = dict[Value, Any]

_PERTURBATION_IN_EPSILONS = 2
_MAX_PARAMETERS = 8  # A shorter vector may be a list of scales, or a region.
_MAX_WEIGHT_BYTES = 2_000_000_000  # Parts are given to sessions as protobuf, which ends at 2 GiB.


@dataclass(frozen=True, slots=True)
class Outcome:
    """The output of a part that is furthest from the trusted one."""

    value: Value
    distance: Distance

    @property
    def departs(self) -> bool:
        return self.distance.excess > 1


class Trials:
    """The trusted result of every value in a model, and the means to compare any part with it."""

    def __init__(
        self,
        graph: Graph,
        feed: Known,
        suspect: ProviderChoice,
        trusted: ProviderChoice,
        manager: SessionManager,
        earlier: Trials | None = None,
    ) -> None:
        self.graph = graph
        self._suspect = suspect
        self._trusted = trusted
        self._manager = manager
        self.earlier = earlier
        """If set, the suspect's sessions first run on its values, and on others of these shapes."""
        weights = {value for node in graph.walk() for value in node.reads}
        if (nbytes := sum(v.constant.nbytes for v in weights if v.constant)) > _MAX_WEIGHT_BYTES:
            raise InvalidArgument(
                f"The model has {nbytes:,} bytes of weights, but at most {_MAX_WEIGHT_BYTES:,} can "
                "be compared. Export it with fewer layers."
            )
        with self._open(graph, suspect) as session:
            compiled = session._ortcore.executor.compiled
            backend = compiled.backends[0]
            if fault := tolerance_fault(backend.backend):
                raise EPFail(f"{suspect[0]} cannot be compared: {fault}.")
            self.extra_tolerance = backend.backend.tolerance
            self._is_narrow = backend.device.device.float16_range
            if self._is_narrow:
                self.extra_tolerance += FLOAT16_TOLERANCE
            taken = [step for step in compiled.plan.program_steps() if step.backend is backend]
            if taken and (refusals := _refusals(session, taken, [feed[v] for v in graph.inputs])):
                raise InvalidArgument(
                    f"There is nothing to compare, since {suspect[0]} declines the model "
                    f"{refusals[0]}."
                )
        if not taken:
            raise InvalidArgument(
                f"{suspect[0]} takes no node of this model, so there is nothing to compare. "
                "`ortcore explain` gives its reasons."
            )
        everything = tuple(value for node in graph.nodes for value in node.writes)
        self.known = dict(feed)
        """The trusted result for every value."""
        self.known |= self._run(replace(graph, outputs=everything), trusted, self.known)

    def can_hold(self, node: Node) -> bool:
        """Whether the suspect's range holds the trusted operands and results of `node`."""
        values = (*node.reads, *node.writes) if self._is_narrow else ()
        return fits_float16([self.known.get(value) for value in values])

    def part(self, nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> Graph:
        """Cut `nodes` out. Its outputs are by default whatever the rest of the model reads."""
        part = subgraph(self.graph, nodes)
        written = [value for node in nodes for value in node.writes]
        results = tuple((part.outputs if outputs is None else outputs) or written)
        return Graph(part.nodes, part.inputs, results, part.name, part.opsets)

    def try_suspect(self, part: Graph) -> Outcome:
        expected = self._expected(part)
        try:
            return self._compare(self._run(part, self._suspect, self.known, warm=True), expected)
        except DeviceLost:
            raise
        except OrtError as error:
            return Outcome(part.outputs[-1], Distance(math.inf, 1, f"it fails: {error}"))

    def lowerings(self, part: Graph) -> dict[str, list[str]]:
        """Return the operators that run in the place of each node of `part` that is lowered."""
        found: dict[str, set[str]] = {}
        with contextlib.suppress(OrtError), self._open(part, self._suspect) as session:
            for node, origin in session._ortcore.executor.compiled.functions.items():
                found.setdefault(str(origin), set()).add(node.operator)
        return {origin: sorted(operators) for origin, operators in found.items()}

    def rounding(self, part: Graph) -> float:
        """Estimate the excess that rounding alone gives `part`, as the larger of two estimates.

        One runs the suspect's kernels separately, each on the previous one's result, so that
        nothing can be fused or share a buffer. The other perturbs every trusted operand in its last
        bits.
        """
        generator = np.random.default_rng(0)
        least = float(np.finfo(np.float16).eps) if self._is_narrow else 0.0
        apart, perturbed = dict(self.known), dict(self.known)
        try:
            for node in part.nodes:
                single = self.part([node], node.writes)
                operands = {v: _perturb(perturbed[v], generator, least) for v in single.inputs}
                perturbed |= self._run(single, self._trusted, operands)
                if len(part.nodes) > 1:
                    apart |= self._run(single, self._suspect, apart)
        except OrtError:
            return 0.0
        runs = [{value: known[value] for value in part.outputs} for known in (apart, perturbed)]
        expected = self._expected(part)
        return max(self._compare(run, expected).distance.excess for run in runs)

    def _expected(self, part: Graph) -> Known:
        """Return the trusted results for the very inputs that `part` is given.

        Within the whole model, a 16-bit value may have been kept in float32 for its readers.
        """
        if any(self.graph.producer(v) and "float16" in str(v.type) for v in part.inputs):
            with contextlib.suppress(InvalidArgument):  # An overflow may have corrupted an index.
                return self._run(part, self._trusted, self.known)
        return self.known

    def _compare(self, results: Known, expected: Known) -> Outcome:
        outcomes = [
            Outcome(value, distance(got, expected[value], self.extra_tolerance))
            for value, got in results.items()
        ]
        return max(outcomes, key=lambda outcome: outcome.distance.excess)

    def _run(self, part: Graph, side: ProviderChoice, known: Known, warm: bool = False) -> Known:
        with self._open(part, side) as session:
            names = dict(
                zip(part.inputs, (each.name for each in session.get_inputs()), strict=True)
            )
            feed = {name: known[value] for value, name in names.items()}
            if warm and self.earlier is not None:
                first = {name: self.earlier.known[value] for value, name in names.items()}
                for other in (first, {name: other_values(data) for name, data in feed.items()}):
                    with contextlib.suppress(InvalidArgument):
                        session.run(None, other)
            return dict(zip(part.outputs, session.run(None, feed), strict=True))

    def _open(self, part: Graph, side: ProviderChoice) -> InferenceSession:
        options = SessionOptions()
        options.add_session_config_entry("session.cache_dir", "")
        if side is self._trusted:
            options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        # What the suspect declines runs on the trusted provider, and so never departs.
        sides = [side] if side[0] == self._trusted[0] else [side, self._trusted]
        # Another runtime may not read the newest opset, so it gets the model's own.
        is_bridged = self._manager._registry.usable(side[0]).is_bridged
        model: onnx.ModelProto = to_onnx(part, None if is_bridged else OPSET)
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            return InferenceSession(
                model.SerializeToString(), options, sides, manager=self._manager
            )


def _refusals(
    session: InferenceSession, steps: Sequence[ProgramStep], inputs: Sequence[Any]
) -> list[str]:
    """Return the reasons, if every step compiles for each set of shapes and declines these."""
    programs = [step.program for step in steps if isinstance(step.program, PerShapeProgram)]
    if len(programs) < len(steps):
        return []
    names = [each.name for each in session.get_inputs()]
    with contextlib.suppress(OrtError):  # The search finds the node that fails.
        session.run(None, dict(zip(names, inputs, strict=True)))
    reasons = [program.refusals() for program in programs]
    return [each[-1] for each in reasons] if all(reasons) else []


def other_values(data: Any) -> Any:
    """Return a float tensor with its elements in another order. Parameters are left alone."""
    is_data = isinstance(data, np.ndarray) and data.size > _MAX_PARAMETERS * (data.ndim < 2)
    return np.roll(data, 1) if is_data and epsilon(data.dtype) else data


def _perturb(data: Any, generator: np.random.Generator, least_precision: float) -> Any:
    if not isinstance(data, np.ndarray) or (precision := epsilon(data.dtype)) is None:
        return data
    precision = max(precision, least_precision)
    factors = 1 + _PERTURBATION_IN_EPSILONS * precision * generator.choice([-1, 1], data.shape)
    with np.errstate(all="ignore"):
        moved = np.asarray(data * factors).astype(data.dtype)
    # Whole numbers are usually exact: sizes, masks and labels.
    return np.where(np.isfinite(moved) & (data != np.round(data)), moved, data)
