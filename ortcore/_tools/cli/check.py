"""`ortcore check`: the conformance suite, on one provider."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ortcore._tools.cli.terminal import print_table, progress, say, styled

if TYPE_CHECKING:
    from ortcore.testing._results import Job, Report

_MAX_WORKERS = 4
_FAILURES_SHOWN = 20
_OPERATOR_KINDS = {
    "passing": "Pass",
    "in_parts": "Pass, as the simpler operators that define them",
    "failing": "Fail",
}


def check(
    provider: Annotated[
        str,
        typer.Argument(
            metavar="PROVIDER",
            help="An installed provider's name, file.py:Class, module:Class, or the path of a "
            "plugin library for onnxruntime.",
        ),
    ],
    options: Annotated[
        list[str] | None,
        typer.Option("--option", "-o", metavar="KEY=VALUE", help="A provider option. Repeatable."),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option(
            "-k",
            metavar="PATTERN",
            help="Only these cases: a path such as copies or generated/Add, or any text in a name.",
        ),
    ] = None,
    jobs: Annotated[
        int,
        typer.Option("--jobs", "-j", min=0, metavar="N", help="Workers; 0 is one a core."),
    ] = 0,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="When a case counts as hung.")
    ] = 60,
    exit_first: Annotated[bool, typer.Option("-x", help="Stop at the first failure.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every case.")] = False,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write JSON; - is stdout.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a web page.")] = None,
) -> None:
    """Run the conformance suite on a provider. The status is 0 only if it passes."""
    from ortcore.testing._reports import html as page
    from ortcore.testing._reports.data import to_json, to_junit
    from ortcore.testing._results import Job, read_settings

    job = Job(provider, read_settings(options or ()), patterns or (), timeout)
    formats = ((json, to_json), (junit, to_junit), (html, page.to_html))
    wanted = [(path, render) for path, render in formats if path is not None]
    for path, _ in wanted:
        if str(path) != "-":
            path.write_bytes(b"")  # Fail now, not after the run, and leave no older verdict.
    workers = jobs or min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    report = _run(job, workers, exit_first)
    for path, render in wanted:
        if str(path) == "-":
            sys.stdout.write(render(report))
        else:
            path.write_text(render(report), "utf-8")
    if all(str(path) != "-" for path, _ in wanted):
        _summarise(report, verbose)
    raise typer.Exit(0 if report.passed else 1)


def _run(job: Job, workers: int, exit_first: bool) -> Report:
    from ortcore.testing import _runner
    from ortcore.testing._results import Status

    with progress("Starting") as line:

        def show(report: Report, done: int, total: int) -> None:
            text = f"{len(report.results)} cases, {len(report.having(Status.FAILED))} failed"
            line.update(done, total=total, description=text)

        return _runner.check(job, workers, lambda failure: exit_first, show)


def _summarise(report: Report, verbose: bool) -> None:
    from ortcore.testing._results import Status

    if verbose:
        rows = [(r.name, r.status, r.message.partition("\n")[0]) for r in report.results]
        print_table("Cases", ["Case", "Result", "Why"], rows)
    failures = report.having(Status.FAILED)
    shown = failures if verbose else failures[:_FAILURES_SHOWN]
    for result in shown:
        say(f"FAILED {result.name}", "bold red")
        say("\n".join(f"  {line}" for line in result.message.splitlines()))
        say(f"  Repeat: {report.job.command(result.name)}\n", "dim")
    if len(shown) < len(failures):
        say(f"And {len(failures) - len(shown)} more failures, which --verbose shows.\n")
    for title, status in (("Expected failures", Status.EXPECTED), ("Skipped", Status.SKIPPED)):
        print_table(title, ["Cases", "Reason"], report.by_reason(status))
    headings = [status.capitalize() for status in Status]
    print_table(
        f"{report.description.provider} on {report.description.device}",
        ["Group", *headings],
        [
            [styled(group, "red" if counts[Status.FAILED] else "")]
            + [counts[status] or "" for status in Status]
            for group, counts in report.by_group().items()
        ],
        headings,
    )
    coverage = report.coverage()
    if total := sum(map(len, coverage.values())):
        say(f"Operators: {total - len(coverage['declined'])} of {total} claimed", "bold")
        for kind, label in _OPERATOR_KINDS.items():
            if names := coverage[kind]:
                say(f"{label} ({len(names)}): {', '.join(names)}")
        say()
    for problem in report.problems():
        say(problem, "red")
    say(report.verdict(), "bold green" if report.passed else "bold red")
