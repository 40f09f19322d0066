"""Loading plugins one by one, so that a broken one costs only itself."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

import pluggy

from ortcore_providers import Provider

GROUP = "ortcore"


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def ortcore_providers(self) -> None:
        """Return a list of `Provider`."""


class Plugin(NamedTuple):
    """One entry point, with what its hook returned or else why it gave nothing."""

    name: str
    distribution: str
    providers: Sequence[Provider] = ()
    fault: str | None = None


def load_plugins() -> Iterator[Plugin]:
    """Yield ortcore's own plugins first, so that none can take their names, then the others."""
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    found = sorted(_entry_points(), key=lambda pair: (pair[0] != "ortcore", pair[0], pair[1].name))
    for distribution, entry in found:
        try:
            yield Plugin(entry.name, distribution, _load(manager, entry, distribution))
        except _Fault as fault:
            yield Plugin(entry.name, distribution, fault=str(fault))


class _Fault(Exception):
    pass


def _entry_points() -> Iterator[tuple[str, metadata.EntryPoint]]:
    """`metadata.entry_points` parses every distribution's list, and takes three times as long."""
    seen = set()
    for distribution in metadata.distributions():
        if f"[{GROUP}]" not in (distribution.read_text("entry_points.txt") or ""):
            continue
        name = distribution.name
        # Of two installations of one distribution, the first on the path is the one imported.
        canonical = re.sub(r"[-_.]+", "-", name).lower() if name else distribution
        if canonical not in seen:
            seen.add(canonical)
            for entry in distribution.entry_points.select(group=GROUP):
                yield name or "an unnamed distribution", entry


def _load(
    manager: pluggy.PluginManager, entry: metadata.EntryPoint, distribution: str
) -> Sequence[Provider]:
    doing = f"importing {entry.value}"
    try:
        plugin = entry.load()
        doing = "registering its hook"
        others = manager.get_plugins()
        manager.register(plugin, f"{distribution}:{entry.name}")
        hook = manager.subset_hook_caller("ortcore_providers", others)
        doing = "its ortcore_providers hook"
        results = hook() if hook.get_hookimpls() else None
    except (Exception, SystemExit) as error:
        raise _Fault(f"{doing} raised {type(error).__name__}: {error}") from error
    if results is None:
        raise _Fault(f"{entry.value} has no function ortcore_providers marked with @hookimpl")
    providers = results[0] if results else None
    if not isinstance(providers, list | tuple):
        raise _Fault(f"its ortcore_providers hook returned {providers!r}, not a list of providers")
    return providers
