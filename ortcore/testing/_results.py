"""The job that `ortcore check` is given, and the results and report that it produces."""

from __future__ import annotations

import collections
import enum
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortcore.errors import InvalidArgument
from ortcore.testing._selection import GROUPS, matches

# These move no element, so a backend with no kernel at all can take them.
_TRIVIAL = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})

_TIMEOUT_S = 60.0

CLAIMS_NOTHING = "The provider claims nothing: it computed no operator in any case."


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    EXPECTED = "expected"
    """It failed, as the provider said it would."""
    DECLINED = "declined"
    SKIPPED = "skipped"


@dataclass(frozen=True, slots=True)
class Job:
    """The provider to check, its options, and the patterns that select cases."""

    target: str
    settings: Mapping[str, str] = field(default_factory=dict)
    patterns: Sequence[str] = ()
    timeout_s: float = _TIMEOUT_S

    def command(self, case: str | None = None) -> str:
        """Return the command line that repeats the check, or one case of it."""
        words = ["ortcore", "check", self.target]
        for name, value in self.settings.items():
            words += ["--option", f"{name}={value}"]
        if self.timeout_s != _TIMEOUT_S:
            words += ["--timeout", f"{self.timeout_s:g}"]
        for pattern in self.patterns if case is None else [case]:
            words += ["-k", pattern]
        return shlex.join(words)


def read_settings(texts: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise InvalidArgument(f"The option is {text!r}, but must be KEY=VALUE.")
        if name in settings:
            raise InvalidArgument(f"The option {name} is given twice.")
        settings[name] = value
    return settings


@dataclass(frozen=True, slots=True)
class Description:
    """The provider, device and batches that a worker reports when it starts."""

    provider: str
    device: str
    batches: Sequence[str]
    expected_failures: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of one case."""

    name: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    operator: str = ""
    """The operator that the case is about, if it is about one."""
    native: bool = False
    """Whether the provider ran that operator itself, and not the body that ONNX defines for it."""
    reason: str = ""
    """Why the provider expects it to fail."""

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


@dataclass(slots=True)
class Report:
    """The results of a check, and the summaries of them."""

    job: Job
    description: Description
    results: list[Result] = field(default_factory=list)
    seconds: float = 0.0
    complete: bool = True
    """False if it was stopped early."""

    def having(self, status: Status) -> list[Result]:
        return [result for result in self.results if result.status is status]

    def by_group(self) -> dict[str, collections.Counter[Status]]:
        counts = {group: collections.Counter[Status]() for group in GROUPS}
        for result in self.results:
            counts[result.group][result.status] += 1
        return {group: counter for group, counter in counts.items() if counter}

    def by_operator(self) -> dict[str, collections.Counter[Status]]:
        counts = collections.defaultdict[str, collections.Counter[Status]](collections.Counter)
        for result in self.results:
            if result.operator:
                counts[result.operator][result.status] += 1
        return dict(sorted(counts.items()))

    def by_reason(self, status: Status) -> list[tuple[str, str]]:
        """Group the skipped or expected cases by reason, as pairs of (cases, reason)."""
        names = collections.defaultdict(list)
        for result in self.having(status):
            names[result.reason or result.message].append(result.name)
        return [
            (first + (f" and {len(rest)} more" if rest else ""), reason)
            for reason, (first, *rest) in names.items()
        ]

    def coverage(self) -> dict[str, list[str]]:
        """Classify the operators that had cases as passing, failing, declined or run in parts."""
        native = {result.operator for result in self.having(Status.PASSED) if result.native}
        kinds: dict[str, list[str]] = {"passing": [], "in_parts": [], "failing": [], "declined": []}
        for operator, counts in self.by_operator().items():
            if counts[Status.FAILED] or (counts[Status.EXPECTED] and not counts[Status.PASSED]):
                kinds["failing"].append(operator)
            elif counts[Status.PASSED]:
                kinds["passing" if operator in native else "in_parts"].append(operator)
            elif counts[Status.DECLINED]:
                kinds["declined"].append(operator)
        return kinds

    def problems(self) -> list[str]:
        """Say why the check does not pass, apart from its failed cases."""
        if not self.complete:
            return ["The check stopped before all of its cases had run."]
        if not self.results:
            return [f"No case matches {' or '.join(map(repr, self.job.patterns))}."]
        tried = [r for r in self.results if r.status not in (Status.DECLINED, Status.SKIPPED)]
        if self.job.patterns:
            return [] if tried else ["Every chosen case was declined or skipped."]
        problems = [
            f"The expected failure {pattern!r} matches no case that ran. Remove it."
            for pattern in self.description.expected_failures
            if not any(matches(result.name, pattern) for result in tried)
        ]
        return problems if self.computes_something() else [*problems, CLAIMS_NOTHING]

    def computes_something(self) -> bool:
        operators = {r.operator for r in self.results if r.native or r.status is Status.FAILED}
        return bool(operators - _TRIVIAL - {""})

    @property
    def passed(self) -> bool:
        return not self.having(Status.FAILED) and not self.problems()

    def verdict(self) -> str:
        words = {Status.EXPECTED: "failed as expected"}
        counts = [f"{len(r)} {words.get(s, s)}" for s in Status if (r := self.having(s))]
        word = "PASSED" if self.passed else "FAILED"
        return f"{word}: {', '.join(counts) or 'no cases'}, in {self.seconds:.1f} s"
