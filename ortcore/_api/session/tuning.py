"""Carries providers' tuning results from one session to another, in onnxruntime's format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ortcore._api.warning import warn
from ortcore._planning.backends import OpenBackend
from ortcore.errors import InvalidArgument, InvalidType


def export(backends: Sequence[OpenBackend]) -> list[dict[str, Any]]:
    exported = []
    for each in backends:
        with each.device.calling("reading its tuning results"):
            if (results := each.backend.tuning_results()) is not None:
                exported.append({"ep": each.name, **results})
    return exported


def adopt(backends: Sequence[OpenBackend], given: object, strict: bool) -> None:
    if not isinstance(given, list | tuple) or not all(isinstance(e, Mapping) for e in given):
        raise InvalidType(
            f"results is {given!r:.80}, but must be a list of dicts from get_tuning_results()."
        )
    for results in given:
        name = results.get("ep")
        takers = [each for each in backends if each.name == name]
        reasons = [] if takers else ["The session does not use that provider."]
        for each in takers:
            try:
                with each.device.calling("taking tuning results"):
                    each.backend.adopt_tuning_results(results)
            except InvalidArgument as error:
                reasons.append(str(error))
        if len(reasons) >= len(takers):
            message = f"The tuning results for {name!r} are not used. {reasons[0]}"
            if strict:
                raise InvalidArgument(message)
            warn(message, UserWarning)
