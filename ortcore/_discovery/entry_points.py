"""Loads plugins one by one, so that a broken one does not affect the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pluggy

from ortcore._discovery.distributions import GROUP, OURS, EntryPoint
from ortcore_providers import Provider, import_atomically
from ortcore_providers._for_core import delaying_fork


class _Hooks:
    @pluggy.HookspecMarker(GROUP)
    def ortcore_providers(self) -> None:
        """Return a list of `Provider`."""


class Plugin(NamedTuple):
    """One entry point, with the providers that its hook returned or the reason it failed."""

    name: str
    distribution: str
    providers: Sequence[Provider] = ()
    fault: str | None = None


def load_plugins(entries: Iterable[EntryPoint]) -> Iterator[Plugin]:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    for entry in entries:
        try:
            yield Plugin(entry.name, entry.distribution, _load(manager, entry))
        except _Fault as fault:
            yield Plugin(entry.name, entry.distribution, fault=str(fault))


class _Fault(Exception):
    pass


def _load(manager: pluggy.PluginManager, entry: EntryPoint) -> Sequence[Provider]:
    doing = f"importing {entry.value}"
    try:
        # A third-party plugin is imported on this thread: it may install a signal handler, or need
        # a module that this thread is in the middle of importing.
        if entry.distribution == OURS:
            import_atomically(entry.value)
        plugin = delaying_fork(entry.load)
        doing = "registering its hook"
        others = manager.get_plugins()
        manager.register(plugin, f"{entry.distribution}:{entry.name}")
        hook = manager.subset_hook_caller("ortcore_providers", others)
        doing = "its ortcore_providers hook"
        results = hook() if hook.get_hookimpls() else None
    except (Exception, SystemExit) as error:
        # Python and pybind11 wrap an interrupt that arrives in certain parts of an import.
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise _Fault(f"{doing} raised {type(error).__name__}: {error}") from error
    if results is None:
        raise _Fault(f"{entry.value} has no function ortcore_providers marked with @hookimpl")
    providers = results[0] if results else None
    if not isinstance(providers, list | tuple):
        raise _Fault(f"its ortcore_providers hook returned {providers!r}, not a list of providers")
    return providers
