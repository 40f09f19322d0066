"""The suite as pytest items: one for each batch, then one for the verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ortcore._api.session.inference_session import InferenceSession
from ortcore._reports.text import printable_lines
from ortcore.errors import OrtError
from ortcore.testing._outcomes import Unclaimed
from ortcore.testing._results import CLAIMS_NOTHING, Job, Report, Result, Status, read_settings
from ortcore.testing._runner import Worker

if TYPE_CHECKING:
    from ortcore.testing._provider_under_test import ProviderUnderTest

_VERDICT = "verdict"


def read_job(config: pytest.Config) -> Job:
    option = config.option
    settings = read_settings(option.ortcore_option)
    return Job(option.ortcore_provider, settings, (), option.ortcore_timeout)


class SuitePlugin:
    """Adds the suite's items to a pytest session, and runs them in a worker process."""

    def __init__(self, config: pytest.Config) -> None:
        try:
            self._job = read_job(config)
            self._worker = Worker(self._job)
            self.report = Report(self._job, self._worker.describe())
        except OrtError as error:
            raise pytest.UsageError(printable_lines(error)) from None
        self._unrun = dict.fromkeys(self.report.description.batches)
        config.add_cleanup(self._worker.discard)

    @pytest.hookimpl(tryfirst=True)  # Before -k is applied.
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        suite = _Suite.from_parent(session, name="ortcore", nodeid="ortcore", plugin=self)
        items.extend(session.genitems(suite))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report.results:
            terminalreporter.section(f"ortcore: {self.report.description.provider}")
        lines = [f"{k}: {', '.join(v)}" for k, v in self.report.coverage().items() if v]
        lines = [line.replace("_", " ", 1) for line in lines if not line.startswith("declined")]
        for cases, reason in self.report.by_reason(Status.EXPECTED):
            lines.append(f"expected to fail: {cases}: {reason}")
        for line in lines:
            terminalreporter.line(printable_lines(line))

    def run(self, name: str) -> None:
        if name == _VERDICT:
            self._conclude()
            return
        results = self._run_batch(name)
        self._fail_on(results)
        statuses = {result.status for result in results}
        if Status.EXPECTED in statuses:
            pytest.xfail(next(result.reason for result in results if result.reason))
        if Status.PASSED not in statuses:
            pytest.skip(f"{results[0].status}: {results[0].message}" if results else "no cases")

    def _run_batch(self, name: str) -> list[Result]:
        results = list(self._worker.run(name))
        self._unrun.pop(name, None)
        self.report.results += results
        return results

    def _conclude(self) -> None:
        problems = [] if self._unrun else self.report.problems()
        # Under -k or xdist, this process has seen only some of the batches.
        for name in [name for name in self._unrun if name.startswith(("generated/", "node/"))]:
            if not self.report.computes_something():
                self._run_batch(name)
        if not problems and not self.report.computes_something():
            problems = [CLAIMS_NOTHING]
        if last := self._worker.finish():
            self._fail_on([last])
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    def _fail_on(self, results: list[Result]) -> None:
        parts = [
            f"{result.name}: {result.message}\nRepeat: {self._job.command(result.name)}"
            for result in results
            if result.status is Status.FAILED
        ]
        if parts:
            pytest.fail(printable_lines("\n\n".join(parts)), pytrace=False)


class _Suite(pytest.Collector):
    def __init__(self, *, plugin: SuitePlugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plugin = plugin

    def collect(self) -> Iterator[pytest.Item]:
        for name in [*self._plugin.report.description.batches, _VERDICT]:
            yield _Item.from_parent(self, name=name, plugin=self._plugin)


class _Item(pytest.Item):
    def __init__(self, *, plugin: SuitePlugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plugin = plugin

    def runtest(self) -> None:
        self._plugin.run(self.name)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


def guarded_sessions(
    under_test: ProviderUnderTest, request: pytest.FixtureRequest
) -> Iterator[Callable[..., InferenceSession]]:
    """Implement the `ortcore_session` fixture."""
    from ortcore.testing._harness import Harness

    harness, failed_before = Harness(under_test), request.session.testsfailed

    def load(model: Any, *, fallback: bool = False) -> InferenceSession:
        try:
            return harness.session(model, alone=not fallback)
        except Unclaimed as refusal:
            pytest.fail(f"{under_test.name} declined the model: {refusal}", pytrace=False)

    yield load
    # A failed test's traceback holds its results, which is no leak of the provider's.
    if faults := harness.close(report_leaks=request.session.testsfailed == failed_before):
        pytest.fail("\n".join(faults), pytrace=False)
