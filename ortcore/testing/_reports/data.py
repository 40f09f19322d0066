"""The JSON and JUnit XML reports."""

from __future__ import annotations

import dataclasses
import json
from xml.etree import ElementTree

from ortcore._reports.text import printable, printable_lines
from ortcore.testing._results import Report, Status

VERSION = 1


def to_json(report: Report) -> str:
    document = {
        "version": VERSION,
        "provider": report.description.provider,
        "device": report.description.device,
        "options": dict(report.job.settings),
        "command": report.job.command(),
        "passed": report.passed,
        "problems": report.problems(),
        "seconds": round(report.seconds, 3),
        "counts": {status: len(report.having(status)) for status in Status},
        "operators": report.coverage(),
        "cases": [
            dataclasses.asdict(result)
            | {"seconds": round(result.seconds, 4), "repeat": report.job.command(result.name)}
            for result in report.results
        ],
    }
    return json.dumps(document, indent=2) + "\n"


def to_junit(report: Report) -> str:
    provider = printable(report.description.provider)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=provider, time=f"{report.seconds:.3f}")
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="version", value=str(VERSION))

    def add(group: str, name: str, seconds: float, tag: str, message: str, body: str) -> None:
        attributes = {"classname": f"{provider}.{group}", "name": name, "time": f"{seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", attributes)
        if tag:
            headline = printable(message.partition("\n")[0])
            ElementTree.SubElement(case, tag, message=headline).text = printable_lines(body)

    for result in report.results:
        tag, message, body = "skipped", f"{result.status}: {result.reason or result.message}", ""
        if result.status is Status.PASSED:
            tag = ""
        elif result.status is Status.FAILED:
            tag, message = "failure", result.message
            body = f"{message}\nRepeat: {report.job.command(result.name)}"
        add(result.group, result.name, result.seconds, tag, message, body)
    for index, problem in enumerate(report.problems()):
        add("verdict", f"verdict/{index}", 0, "failure", problem, problem)
    for name, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(name, str(len(suite.findall(f".//{tag}"))))
    suite.set("errors", "0")
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"
