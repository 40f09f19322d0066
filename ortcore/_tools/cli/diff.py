"""`ortcore diff`: the first node at which a provider departs from a trusted one."""

from __future__ import annotations

import contextlib
import functools
import math
import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from ortcore._discovery.registry import CPU, REFERENCE
from ortcore._loading import LoadOptions, load_model
from ortcore._simplify import simplify
from ortcore._tools.cli.inputs import InputOption, Inputs, RandomOption, SeedOption, gather_inputs
from ortcore._tools.cli.options import (
    PROVIDER_SYNTAX,
    JsonOption,
    ModelArgument,
    default_manager,
    open_in_other_runtime,
    open_session,
    parse_provider,
)
from ortcore._tools.cli.outputs import write_outputs
from ortcore._tools.cli.shapes import DimOption, InputSizes, ShapeOption
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, progress, say
from ortcore.errors import DeviceLost, FallbackWarning, InvalidArgument, OrtError
from ortcore_providers import Graph, Value, to_onnx

if TYPE_CHECKING:
    from ortcore._tools.diff import Finding, Search, Trials

_MODEL_NAME = "model.onnx"
_SHOWN_NODES = 20
_OTHER_SIZE = 3
_OUTPUTS_DIFFER = "outputs differ"
_HEADLINES = {
    "wrong kernel": "Wrong kernel: given the trusted inputs, {provider} gets {last} wrong.",
    "wrong group": (
        "Wrong group: {provider} gets each of {count} nodes right alone, but not together. Suspect "
        "a fusion, or memory that they share. The first wrong result is that of {last}."
    ),
    "stale state": (
        "Stale state: {provider} gets {last} right in a new session, but wrong after runs on other "
        "inputs. Suspect an operand, a plan or an output that it keeps."
    ),
    "rounding": (
        "No fault: {provider} first departs at {last}, but by no more than rounding, accumulated "
        "over {count} nodes, explains."
    ),
}


def diff(
    model: ModelArgument,
    provider: Annotated[
        str, typer.Option("--provider", "-p", metavar=PROVIDER_SYNTAX, help="The one to test.")
    ] = "cpu",
    against: Annotated[
        str | None,
        typer.Option(
            metavar=PROVIDER_SYNTAX,
            help="The trusted one, such as onnxruntime. By default cpu, or for cpu, reference.",
        ),
    ] = None,
    files: InputOption = None,
    folder: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="For the minimal model; MODEL-diff."),
    ] = None,
    shapes: ShapeOption = None,
    dims: DimOption = None,
    random: RandomOption = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Find the first node that a provider gets wrong, and write a minimal model that shows it.

    The exit status is 1 for a fault, and 0 if the results agree or differ only by rounding.
    """
    from ortcore._tools.diff import Trials, Verdict

    folder = folder or Path(f"{model.stem}-diff")
    if (target := folder / _MODEL_NAME).exists() and target.samefile(model):
        raise InvalidArgument(
            f"The minimal model would overwrite {str(model)!r}. Give --output another folder."
        )
    suspect = parse_provider(provider)
    against = against or (REFERENCE if suspect[0] == CPU else CPU)
    trusted = parse_provider(against)
    with plugins_to_stderr(), warnings.catch_warnings(action="ignore", category=FallbackWarning):
        with open_session(model, [against]) as session:
            sizes = InputSizes(session._ortcore.signature, shapes, dims)
            made_up = functools.partial(gather_inputs, session, files, sizes, random, lowest=-1)
            first = made_up(seed)
            # A model may need its dynamic sizes to be related, so the same sizes are a fallback.
            seconds = [made_up(seed + 1, dynamic_size=size) for size in (_OTHER_SIZE, 1)]
            scalars = session._ortcore.signature.scalars
            any_rank = any(np.ndim(first.feed.get(name, 0)) for name in scalars)
        rules = functools.partial(default_manager()._registry.session_type_rules, [suspect[0]], ())
        options = LoadOptions(type_rules=rules, any_rank=any_rank)
        with contextlib.closing(load_model(model, options)) as original:
            loaded = simplify(original)
            defaults = {value: default.numpy() for value, default in loaded.defaults.items()}

            def make_trials(inputs: Inputs, earlier: Trials | None) -> Trials:
                known = _known(loaded.graph, defaults, inputs, seed, again=earlier is not None)
                with progress(f"Running on {trusted[0]}"):
                    return Trials(loaded.graph, known, suspect, trusted, default_manager(), earlier)

            with sizes.blamed():
                trials = make_trials(first, None)
            feed = {v.name: trials.known[v] for v in loaded.graph.inputs if v.name in first.feed}
            search, finding = _search(trials, "Comparing nodes")
            for second in seconds if finding is None or not finding.is_fault else ():
                try:
                    again = make_trials(second, trials)
                except DeviceLost:
                    raise
                except OrtError:
                    continue  # The trusted provider refuses these inputs.
                if (later := _search(again, "Comparing again")[1]) and later.is_fault:
                    trials, finding = again, later
                break
            report = {"provider": suspect[0], "trusted": trusted[0], "compared": len(search.nodes)}
            report |= _describe(finding, trials, folder)
        if not search.has_random_nodes:
            report |= _compare_original(
                model, provider, against, first.feed | feed, trials, finding
            )
    if as_json:
        print_json(report)
    else:
        _print(report, finding, ["-p", provider, "--against", against])
        if "original" in report:
            _print_original(report, against)
    raise typer.Exit(report["verdict"] not in ("same", Verdict.ROUNDING))


def _known(
    graph: Graph, defaults: dict[Value, Any], inputs: Inputs, seed: int, again: bool
) -> dict[Value, Any]:
    """Return each input's value. The second time, the elements of files are in another order."""
    from ortcore._tools.diff import other_values, token_ids

    known, generator = dict(defaults), np.random.default_rng([seed, again])
    made_up = {each["name"] for each in inputs.described if each["random"]}
    for value in graph.inputs:
        data = inputs.feed.get(value.name, known.get(value))
        if value.name in made_up:
            data = token_ids(graph, value, inputs.feed[value.name], generator)
        elif again and value.name in inputs.feed:
            data = other_values(data)
        known[value] = data
    return known


def _search(trials: Trials, title: str) -> tuple[Search, Finding | None]:
    from ortcore._tools.diff import Search

    search = Search(trials)
    with progress(title, len(search.nodes)) as line:
        return search, search.run(line.advance)


def _compare_original(
    model: Path,
    provider: str,
    against: str,
    feed: dict[str, Any],
    trials: Trials,
    finding: Finding | None,
) -> dict[str, Any]:
    """If the trusted side is another runtime, compare the outputs that it gives for the file.

    The search gives both sides the graph as ortcore loaded it, so it cannot see a fault in loading.
    """
    from ortcore._tools.diff.distance import distance
    from ortcore._tools.diff.search import ROUNDING_SPREAD

    if (finding and finding.is_fault) or (runner := open_in_other_runtime(model, against)) is None:
        return {}
    with open_session(model, [provider]) as session:
        names = [output.name for output in session.get_outputs()]
        pairs = zip(names, session.run(None, feed), runner(feed), strict=True)
        found = {name: distance(got, want, trials.extra_tolerance) for name, got, want in pairs}
    name, worst = max(found.items(), key=lambda item: item[1].excess)
    error = worst.error if math.isfinite(worst.error) else None
    report: dict[str, Any] = {"original": {"output": name, "error": error, "detail": worst.detail}}
    if finding is None and worst.excess > ROUNDING_SPREAD:
        report["verdict"] = _OUTPUTS_DIFFER
    return report


def _describe(finding: Finding | None, trials: Trials, folder: Path) -> dict[str, Any]:
    """Write the minimal model, with its inputs and the trusted outputs."""
    if finding is None:
        return {"verdict": "same"}
    part, distance = finding.part, finding.outcome.distance
    folder.mkdir(parents=True, exist_ok=True)
    # It holds some of the model's weights, which may be private.
    (folder / _MODEL_NAME).unlink(missing_ok=True)
    (folder / _MODEL_NAME).touch(0o600)
    (folder / _MODEL_NAME).write_bytes(to_onnx(part).SerializeToString())
    files: dict[str, Any] = {"model": str(folder / _MODEL_NAME)}
    for role, values in (("inputs", part.inputs), ("expected", part.outputs)):
        named = {value.name: trials.known[value] for value in values}
        written = write_outputs(named, folder / role)
        files[role] = {name: str(path) for name, path in written.items()}
    last = part.producer(finding.outcome.value) or part.nodes[-1]
    return {
        "verdict": finding.verdict.value,
        "node": {"name": last.name, "operator": last.operator},
        "nodes": [{"name": node.name, "operator": node.operator} for node in part.nodes],
        "lowered": trials.lowerings(part),
        "output": finding.outcome.value.name,
        "error": distance.error if math.isfinite(distance.error) else None,
        "detail": distance.detail,
        "files": files,
    }


def _print(report: dict[str, Any], finding: Finding | None, choices: list[str]) -> None:
    provider = report["provider"]
    if finding is None:
        count = report["compared"]
        say(f"{provider} agrees with {report['trusted']} on all {count} nodes, alone and together.")
        return
    part, files = finding.part, report["files"]
    last = part.producer(finding.outcome.value)
    say(
        _HEADLINES[finding.verdict].format(provider=provider, last=last, count=len(part.nodes)),
        "bold",
    )
    say(f"Output {report['output']!r}: {report['detail']}")
    for origin, operators in report["lowered"].items():
        say(
            f"{origin} ran as its lowering, so suspect the kernels for {', '.join(operators)}, or "
            "the lowering itself."
        )
    if len(part.nodes) > 1:
        say("".join(f"\n  {node}" for node in part.nodes[-_SHOWN_NODES:]))
    inputs = [word for name, path in files["inputs"].items() for word in ("-i", f"{name}={path}")]
    if report["verdict"] == "stale state":
        inputs = []  # Files would fix the shapes, and it may take a change of shape.
    say("\nTo see it in a minimal model:")
    say("  " + shlex.join(["ortcore", "diff", files["model"], *choices, *inputs]))


def _print_original(report: dict[str, Any], against: str) -> None:
    original = report["original"]
    if report["verdict"] == _OUTPUTS_DIFFER or original["error"] is None:
        say(
            f"But the outputs differ when {against} runs the file itself. The cause is one of its "
            "graph optimisations, or the way in which ortcore loads the model.",
            "bold",
        )
        say(f"Output {original['output']!r}: {original['detail']}")
    else:
        error = original["error"]
        say(f"When {against} runs the file itself, the outputs' largest error is {error:.1e}.")
