"""Protobuf written by hand, for models that the protobuf library would refuse to build."""


def header(number, length):
    """What comes before `length` bytes in the field `number`, which is below 16."""
    groups = [length >> shift & 0x7F for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def opening(numbers, length):
    """What comes before `length` bytes that lie in nested fields, named outermost first."""
    headers = []
    for number in reversed(numbers):
        headers.append(header(number, length))
        length += len(headers[-1])
    return b"".join(reversed(headers))


def inside(numbers, content=b""):
    """Protobuf merges a repeated message, so this can be appended to a serialised model."""
    return opening(numbers, len(content)) + content
