"""Every error that ortcore raises. The names are onnxruntime's, and all derive from `OrtError`."""

from ortcore_providers import (
    Cancelled,
    DeviceLost,
    Fail,
    InvalidArgument,
    OrtError,
    OutOfMemory,
    Unavailable,
)

__all__ = [
    "Cancelled",
    "DeviceLost",
    "EPFail",
    "Fail",
    "FallbackWarning",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "InvalidType",
    "ModelLoadCanceled",
    "NoSuchFile",
    "NotImplemented",
    "NotShareable",
    "OrtError",
    "OutOfMemory",
    "Unavailable",
]


class InvalidType(InvalidArgument, TypeError):
    """An argument has the wrong Python type."""


class NotShareable(InvalidArgument, BufferError):
    """A tensor cannot be shared through DLPack as asked. Consumers expect a `BufferError`."""


class NoSuchFile(OrtError):
    """A model or its external data cannot be found or opened."""


class InvalidProtobuf(OrtError):
    """A file is damaged, or is not an ONNX model."""


class InvalidGraph(OrtError):
    """A model breaks ONNX's rules, or uses an operator or version that is not known."""


class NotImplemented(OrtError):
    """No provider takes a node, or ortcore does not offer a feature."""


class EPFail(Fail):
    """A provider raised something other than an `OrtError`, or broke the contract."""


class ModelLoadCanceled(Cancelled):
    """`SessionOptions.set_load_cancellation_flag` stopped a session from being created."""


class FallbackWarning(UserWarning):
    """A session runs on something other than what was asked for, or on the reference provider."""
