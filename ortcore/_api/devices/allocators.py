"""Configures the shared arena of a memory, and replaces its raw allocator."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ortcore._api.arguments import instance_of, integer
from ortcore._api.devices.enums import ArenaExtendStrategy, OrtAllocatorType
from ortcore._api.devices.ep_device import memory_of_kind
from ortcore._api.devices.locating import default_registry, described_memory
from ortcore._api.devices.memory_info import OrtMemoryInfo, hardware_of
from ortcore._api.enumeration import member_of
from ortcore._memory.device import Memory
from ortcore.errors import InvalidArgument
from ortcore_providers import ArenaConfig, ExternalAllocator
from ortcore_providers._for_core import Function, publish

_SETTINGS = (
    "max_mem",
    "arena_extend_strategy",
    "initial_chunk_size_bytes",
    "max_dead_bytes_per_chunk",
    "initial_growth_chunk_size_bytes",
    "max_power_of_two_extend_bytes",
)
_FUNCTION_OPTIONS = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")
_ARENA_OPTIONS = {"gpu_mem_limit": "max_mem", "arena_extend_strategy": "arena_extend_strategy"}


class OrtArenaCfg:
    """Settings for how an arena grows, for `create_and_register_allocator`.

    Give the first four settings in order, or a dict of any. 0 leaves `max_mem` unset, and -1 leaves
    any other unset.
    """

    __slots__ = _SETTINGS

    max_mem: int
    """The most bytes to hold from the device at once."""
    arena_extend_strategy: int
    """An `ArenaExtendStrategy`: 0 doubles each new block, and 1 takes just what is asked for."""
    initial_chunk_size_bytes: int
    """The size of the first block."""
    max_dead_bytes_per_chunk: int
    """The most bytes that may be wasted in a block that cannot be split."""
    initial_growth_chunk_size_bytes: int
    """Twice the size that doubling starts from, unless `initial_chunk_size_bytes` is set."""
    max_power_of_two_extend_bytes: int
    """The block size at which doubling stops."""

    def __init__(
        self,
        max_mem: int | Mapping[str, int] = 0,
        arena_extend_strategy: int = -1,
        initial_chunk_size_bytes: int = -1,
        max_dead_bytes_per_chunk: int = -1,
    ) -> None:
        named = max_mem if isinstance(max_mem, Mapping) else {"max_mem": max_mem}
        rest = arena_extend_strategy, initial_chunk_size_bytes, max_dead_bytes_per_chunk, -1, -1
        for name, setting in [*zip(_SETTINGS, (0, *rest), strict=True), *named.items()]:
            self.__setattr__(name, setting)

    def __setattr__(self, name: str, setting: Any) -> None:
        if name not in _SETTINGS:
            raise InvalidArgument(f"{name!r} is not an arena setting: {', '.join(_SETTINGS)}.")
        number = integer(setting, name, 0 if name == "max_mem" else -1)
        if name == "arena_extend_strategy" and number != -1:
            member_of(ArenaExtendStrategy, int(number), name)
        super().__setattr__(name, number)

    def _config(self) -> ArenaConfig:
        usual = ArenaConfig()
        first = [self.initial_chunk_size_bytes, self.initial_growth_chunk_size_bytes // 2]
        dead, largest = self.max_dead_bytes_per_chunk, self.max_power_of_two_extend_bytes
        return ArenaConfig(
            limit=self.max_mem or None,
            exact=self.arena_extend_strategy == ArenaExtendStrategy.kSameAsRequested,
            first_block_nbytes=next((size for size in first if size > 0), usual.first_block_nbytes),
            max_growth_nbytes=largest if largest > 0 else usual.max_growth_nbytes,
            max_dead_nbytes=dead if dead >= 0 else usual.max_dead_nbytes,
        )

    def __repr__(self) -> str:
        return f"OrtArenaCfg({ {name: getattr(self, name) for name in _SETTINGS} })"


def create_and_register_allocator(
    mem_info: OrtMemoryInfo,
    arena_cfg: OrtArenaCfg | None = None,
    *,
    alloc: Function = None,
    free: Function = None,
    empty_cache: Function = None,
) -> None:
    """Give a memory a new shared arena, for the sessions and values made from now on.

    With `alloc` and `free`, which are callables or the addresses of C functions, its blocks come
    from them in place of the device's allocator. `ORT_DEVICE_ALLOCATOR` turns pooling off.
    """
    memory = described_memory(None, instance_of(OrtMemoryInfo, mem_info, "mem_info"))
    _register(memory, mem_info, arena_cfg, alloc, free, empty_cache)


def create_and_register_allocator_v2(
    provider_type: str,
    mem_info: OrtMemoryInfo,
    options: Mapping[str, Any],
    arena_cfg: OrtArenaCfg | None = None,
) -> None:
    """Like `create_and_register_allocator`, for a memory of the named provider.

    `options` takes `gpu_external_alloc`, `gpu_external_free` and `gpu_external_empty_cache`. It
    also takes `gpu_mem_limit` and `arena_extend_strategy`, which `arena_cfg` overrides.
    """
    instance_of(str, provider_type, "provider_type")
    device = instance_of(OrtMemoryInfo, mem_info, "mem_info")._device
    if device is None or device.provider.name != provider_type:
        devices = default_registry().usable(provider_type).devices
        device = next((d for d in devices if hardware_of(d) == mem_info._hardware), None)
    if device is None:
        raise InvalidArgument(f"No device of {provider_type} has the memory {mem_info!r}.")
    options = {} if options is None else instance_of(dict, options, "options")
    known = [*_FUNCTION_OPTIONS, *_ARENA_OPTIONS]
    if unknown := [name for name in options if name not in known]:
        raise InvalidArgument(f"{unknown[0]!r} is not an allocator option: {', '.join(known)}.")
    settings = {
        _ARENA_OPTIONS[name]: _number(options[name]) for name in options.keys() & _ARENA_OPTIONS
    }
    info = OrtMemoryInfo._of(memory_of_kind(device, mem_info._kind), mem_info._kind)
    functions = [options.get(name) for name in _FUNCTION_OPTIONS]
    arena_cfg = OrtArenaCfg(settings) if arena_cfg is None else arena_cfg
    _register(described_memory(None, info), mem_info, arena_cfg, *functions)


def _number(option: Any) -> Any:
    if not isinstance(option, str):
        return option
    return (
        int(option) if option.isdecimal() else ArenaExtendStrategy.__members__.get(option, option)
    )


def _register(
    memory: Memory, info: OrtMemoryInfo, settings: OrtArenaCfg | None, *functions: Function
) -> None:
    settings = (
        OrtArenaCfg() if settings is None else instance_of(OrtArenaCfg, settings, "arena_cfg")
    )
    allocator = None
    if not all(isinstance(each, int | str | None) and each in (None, 0, "0") for each in functions):
        if not memory.has_addresses:
            raise InvalidArgument(f"Blocks of {memory} have no addresses for alloc to return.")
        allocator = ExternalAllocator(
            *functions,
            alignment=memory.allocator.alignment,
            host_addressable=memory.host_can_address,
        )
        allocator.max_nbytes = memory.allocator.max_nbytes
        allocator.splittable = memory.allocator.splittable
    pooled = info.allocator_type is not OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    memory.configure(dataclasses.replace(settings._config(), pooled=pooled, allocator=allocator))


publish("ortcore", [OrtArenaCfg, create_and_register_allocator, create_and_register_allocator_v2])
