"""What is certain about values before a run, beyond what their types can say."""

from __future__ import annotations

from typing import TypeAlias

from ortcore_providers import ElementType, Value

MAX_ELEMENTS = 128
"""The longest vector whose elements are followed. Enough for the pads of any tensor."""

TRACKED_TYPES = frozenset({ElementType.INT64, ElementType.INT32, ElementType.BOOL})


class Symbol:
    """A size that is not known. Unlike equal names, one symbol does mean one size."""

    __slots__ = ("name",)

    def __init__(self, name: str | None = None) -> None:
        self.name = name


Size: TypeAlias = int | Symbol
Sizes: TypeAlias = tuple[Size, ...]
Elements: TypeAlias = tuple[Size | None, ...]
"""The content of a scalar or vector of integers. None is any integer, negative ones included."""


class Facts:
    def __init__(self) -> None:
        self.known_sizes: dict[Value, Sizes] = {}
        self.known_elements: dict[Value, Elements] = {}

    def sizes(self, value: Value | None) -> Sizes | None:
        """Return a tensor's shape, if its rank is known."""
        if value is None:
            return None
        sizes = self.known_sizes.get(value)
        if sizes is None and (shape := value.shape) is not None:
            sizes = tuple([size if isinstance(size, int) else Symbol(size) for size in shape])
            self.known_sizes[value] = sizes
        return sizes

    def elements(self, value: Value | None) -> Elements | None:
        """Return what is known of a short vector or scalar of integers, if its length is."""
        if value is None or value.element_type not in TRACKED_TYPES:
            return None
        elements = self.known_elements.get(value)
        if elements is None and (length := short_length(value)) is not None:
            if value.constant is None:
                return (None,) * length
            elements = self.known_elements[value] = tuple(value.constant.numpy().ravel().tolist())
        return elements

    def integers(self, value: Value | None) -> tuple[int, ...] | None:
        """Return the elements, if all of them are known."""
        elements = self.elements(value)
        if elements is None:
            return None
        integers = tuple([element for element in elements if isinstance(element, int)])
        return integers if len(integers) == len(elements) else None


def short_length(value: Value) -> int | None:
    """Return the number of elements of a scalar or a short vector."""
    shape = value.shape
    if shape is None or len(shape) > 1:
        return None
    length = shape[0] if shape else 1
    return length if isinstance(length, int) and length <= MAX_ELEMENTS else None
