"""`ortcore devices`: what is installed, and why anything is not usable."""

from __future__ import annotations

import dataclasses
from typing import Any

from ortcore._discovery.options import option_names, options_as_text
from ortcore._discovery.registration import Registration
from ortcore._memory.device import DeviceState
from ortcore._reports.text import short_name
from ortcore._tools.cli.options import JsonOption, default_manager
from ortcore._tools.cli.terminal import plugins_to_stderr, print_json, print_table, styled
from ortcore_providers import MemoryKind


def devices(as_json: JsonOption = False) -> None:
    """List providers, devices and allocators, and why any plugin is unusable."""
    manager = default_manager()
    entries = manager._registry.registrations
    with plugins_to_stderr():
        available = manager.get_available_providers(include_emulated=True)
        best_first = dict.fromkeys([*available, *entries])
        providers = [_provider(entries[name]) for name in best_first]
    set_aside = [dataclasses.asdict(aside) for aside in manager.set_aside]
    if as_json:
        print_json({"providers": providers, "set_aside": set_aside})
    else:
        _print_tables(providers, set_aside)


def _provider(entry: Registration) -> dict[str, Any]:
    provider = entry.provider
    defaults = options_as_text(provider.options())
    return {
        "name": provider.name,
        "vendor": str(provider.vendor),
        "distribution": entry.distribution,
        "options": {name: defaults.get(name) for name in option_names(provider)},
        "listed": bool(provider.listed),
        "devices": [_device(state) for state in entry.devices] if provider.listed else [],
        "unavailable": entry.absence if provider.listed else None,
    }


def _device(state: DeviceState) -> dict[str, Any]:
    return {
        "device_id": int(state.identity.device_id),
        "type": state.identity.type.value,
        "vendor_id": int(state.identity.vendor_id),
        "name": str(state.device.name),
        "emulated": bool(state.device.emulated),
        "allocators": {
            kind.value: {
                "name": type(memory.allocator).__name__,
                "alignment": memory.allocator.alignment,
            }
            for kind in MemoryKind
            if (memory := state.memories.get(kind))
        },
    }


def _print_tables(providers: list[dict[str, Any]], set_aside: list[dict[str, Any]]) -> None:
    pairs = [(provider, device) for provider in providers for device in provider["devices"]]
    print_table(
        "Devices, best first",
        ["Provider", "From", "Device", "Name"],
        [
            [
                styled(provider["name"], "green"),
                provider["distribution"],
                f"{device['type']}:{device['device_id']}",
                device["name"] + " (emulated)" * device["emulated"],
            ]
            for provider, device in pairs
        ],
    )
    print_table(
        "Allocators",
        ["Device", "Default", "Host-accessible", "Read-only"],
        [
            [
                f"{short_name(provider['name'])}:{device['device_id']}",
                *(device["allocators"].get(kind.value, {}).get("name", "-") for kind in MemoryKind),
            ]
            for provider, device in pairs
        ],
    )
    print_table(
        "Without a device",
        ["Provider", "From", "Reason"],
        [
            [styled(each["name"], "yellow"), each["distribution"], each["unavailable"]]
            for each in providers
            if each["unavailable"] is not None
        ],
    )
    print_table(
        "Used only when named",
        ["Provider", "From"],
        [[each["name"], each["distribution"]] for each in providers if not each["listed"]],
    )
    print_table(
        "Set aside",
        ["Plugin", "From", "Reason"],
        [[styled(each["name"], "red"), each["distribution"], each["reason"]] for each in set_aside],
    )
