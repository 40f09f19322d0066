"""The errors that a provider may raise. `ortcore.errors` adds those that only the core raises."""


class OrtError(RuntimeError):
    """The base of every error that ortcore raises."""


class Fail(OrtError):
    """Something could not be done, and no narrower class says why."""


class InvalidArgument(OrtError, ValueError):
    """An input, shape, option or other argument is not what was expected."""


class OutOfMemory(Fail, MemoryError):
    """An allocation failed. The session or value that needed it stays usable."""


class Cancelled(Fail):
    """`RunOptions.terminate` stopped the run."""


class Unavailable(Fail):
    """A provider has no usable device. The message says what is missing, and the remedy."""


class DeviceLost(Fail):
    """A device has failed permanently. The core refuses all later work on it."""
