"""The arguments that several commands take, and what they mean."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from ortcore import InferenceSession, SessionManager, SessionOptions
from ortcore._api.session.building import NO_REFERENCE
from ortcore._discovery.options import parse_options
from ortcore._reports.text import short_name
from ortcore._tools.cli.terminal import plugins_to_stderr, progress
from ortcore.errors import InvalidArgument
from ortcore_providers import Bridge

ProviderChoice: TypeAlias = tuple[str, dict[str, str]]
Runner: TypeAlias = Callable[[Mapping[str, Any]], list[Any]]
"""A function from a feed to all of a model's outputs."""

PROVIDER_SYNTAX = "NAME[:KEY=VALUE,...]"

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
ProvidersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--provider",
        "-p",
        metavar=PROVIDER_SYNTAX,
        help="A provider, such as cpu or simulated:device_id=1. Repeat it to give several.",
    ),
]
ThreadsOption = Annotated[
    int, typer.Option("--threads", min=0, metavar="N", help="Threads for one run; 0 is all.")
]
NoReferenceOption = Annotated[
    bool,
    typer.Option("--no-reference", help="Fail rather than use the slow reference provider."),
]


def default_manager() -> SessionManager:
    with plugins_to_stderr():
        manager = SessionManager.default()
        manager._registry.complete()  # A plugin may print as it is imported.
    return manager


def parse_provider(text: str) -> ProviderChoice:
    """Read `NAME[:key=value,...]`, or raise `Unavailable` if that provider has no device.

    A part without "=" continues the value before it, as in `operators=Add,MatMul`.
    """
    name, _, rest = text.partition(":")
    options: dict[str, str] = {}
    key = ""
    for part in rest.split(",") if rest else ():
        before, equals, after = part.partition("=")
        if equals and before.strip() in options:
            raise InvalidArgument(f"The provider {text!r} sets {before.strip()} twice.")
        if equals:
            key = before.strip()
            options[key] = after
        elif key:
            options[key] += f",{part}"
        else:
            raise InvalidArgument(f"The provider is {text!r}, but must be {PROVIDER_SYNTAX}.")
    return _full_name(name.strip()), options


def open_session(
    model: Path | bytes,
    providers: Sequence[str] | None,
    threads: int = 0,
    no_reference: bool = False,
    manager: SessionManager | None = None,
    profile: Path | None = None,
) -> InferenceSession:
    """With `profile`, the session writes a profile into that folder."""
    options = SessionOptions(intra_op_num_threads=threads)
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile / "profile")
    options.add_session_config_entry(NO_REFERENCE, str(int(no_reference)))
    with progress(f"Loading {model.name if isinstance(model, Path) else 'the model'}"):
        choices = [parse_provider(text) for text in providers or ()]
        return InferenceSession(model, options, choices, manager=manager or default_manager())


def open_in_other_runtime(model: Path, provider: str, threads: int = 0) -> Runner | None:
    """If `provider` is a bridge, load the model's file in the runtime that it leads to."""
    name, settings = parse_provider(provider)
    bridge = default_manager()._registry.usable(name).provider
    if not isinstance(bridge, Bridge):
        return None
    return bridge.open_model(str(model), parse_options(bridge, settings)[0], threads)


def _full_name(name: str) -> str:
    registry = default_manager()._registry
    known = [*registry.registrations, *(aside.name for aside in registry.set_aside)]
    if name not in registry.registrations:
        matches = [
            each for each in known if name.lower() in (each.lower(), short_name(each).lower())
        ]
        name = matches[0] if matches else name
    with plugins_to_stderr():
        return registry.usable(name).provider.name
