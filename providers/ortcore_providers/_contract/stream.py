"""The role of a device's work queue."""

from abc import ABC, abstractmethod


class Stream(ABC):
    """A queue of work on a device, which runs in order. One thread uses it at a time."""

    handle: int = 0
    """The driver's handle for the queue, to give to other frameworks."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all the work queued so far, and raise any error that it caused."""

    def close(self) -> None:
        """Release the queue, which is idle."""
