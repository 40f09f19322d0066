"""The options of the providers that onnxruntime backs."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ForwardedOptions:
    """The options of one of onnxruntime's providers, under its own name."""

    device_id: int = 0
    forwarded: dict[str, str] = field(default_factory=dict)
    """Every other option, which onnxruntime gets as a string."""


@dataclass(frozen=True)
class OnnxruntimeOptions(ForwardedOptions):
    provider: str | None = None
    """Which of onnxruntime's providers to use: by default the library's first, or else the CPU."""
    library: str | None = None
    """The path of a plugin library to load first. It stays loaded until the process ends."""
