"""The loader's own decoder agrees with protobuf. ORTCORE_FUZZ_SECONDS makes the run a long one."""

import os
import random
import time

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

from ortcore._loading import limits, load_model
from ortcore._loading.parsing.messages import Message, ModelProto, Unread, ValueInfoProto, decode
from ortcore.errors import InvalidGraph, InvalidProtobuf
from tests.support.wire import inside

SECONDS = float(os.environ.get("ORTCORE_FUZZ_SECONDS", 0))
WORDS = ["", "x", "Relu", "größe"]
SCALARS = {
    Field.TYPE_INT32: [0, 1, -1, 300, -(2**31)],
    Field.TYPE_INT64: [0, 1, -1, 300, 2**63 - 1, -(2**63)],
    Field.TYPE_UINT64: [0, 300, 2**64 - 1],
    Field.TYPE_FLOAT: [0.0, -0.5, np.inf],
    Field.TYPE_DOUBLE: [0.0, 1e300],
    Field.TYPE_ENUM: [0, 1],
    Field.TYPE_STRING: WORDS,
    Field.TYPE_BYTES: [b"", b"\xff\0", b"LEAF"],
}
# The decoder checks only the outermost level of these, and the loader reads nothing of them.
UNREAD = {"training_info", "device_configurations", "quantization_annotation"}


def filled(message, rng, depth=0):
    """Set a random part of all the fields that onnx.proto declares."""
    message.SetInParent()
    for field in message.DESCRIPTOR.fields:
        if field.name in UNREAD or rng.random() > (0.3 if field.message_type else 0.5):
            continue
        value, count = getattr(message, field.name), rng.randrange(3)
        if field.message_type and depth < 6:
            for inner in [value.add() for _ in range(count)] if field.is_repeated else [value]:
                filled(inner, rng, depth + 1)
        elif not field.message_type and field.is_repeated:
            value.extend(rng.choices(SCALARS[field.type], k=count))
        elif not field.message_type:
            setattr(message, field.name, rng.choice(SCALARS[field.type]))
    return message


def serialised(rng):
    proto = filled(onnx.ModelProto(), rng)
    filled(proto.graph.node.add().attribute.add(), rng, 3)
    filled(proto.graph.input.add().type, rng, 2)
    return proto.SerializeToString()


def damaged(rng):
    data = bytearray(serialised(rng))
    place = rng.randrange(len(data))
    data[place] = rng.choice([0, 0xFF, data[place] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return bytes(data[: rng.choice([place, None, None, None])])


def merged(rng):
    return serialised(rng) + serialised(rng) + serialised(rng)


def assert_same(ours, theirs):
    for field in theirs.DESCRIPTOR.fields:
        got, want = getattr(ours, field.name, None), getattr(theirs, field.name)
        if got is None:
            continue
        if field.enum_type and got not in field.enum_type.values_by_number:
            continue  # protobuf drops a number that the enum lacks, and so does the loader.
        if field.is_repeated:
            assert len(got) == len(want), field.full_name
            if field.type == Field.TYPE_UINT64:
                got = got.view(np.uint64)
            pairs = zip(got, want, strict=True)
        else:
            assert ours.has(field.name) == theirs.HasField(field.name), field.full_name
            pairs = [(got, want)] if ours.has(field.name) or not field.message_type else []
        for one, other in pairs:
            if field.name == "value_info":
                assert_same(decode(ValueInfoProto, one), other)
            elif isinstance(one, Message):
                assert_same(one, other)
            elif isinstance(one, str) and isinstance(other, bytes):
                assert one == other.decode(errors="backslashreplace"), field.full_name
            else:
                assert one == other or (one != one and other != other), field.full_name


def agrees(data):
    """Compare the two decoders, and return whether the data is well formed."""
    try:
        theirs = onnx.ModelProto.FromString(data)
    except DecodeError:
        with pytest.raises(ValueError, match=r"field|number"):
            decode(ModelProto, data)
        return False
    try:
        ours = decode(ModelProto, data)
    except ValueError as error:
        if "wire type" in str(error):
            return True  # protobuf steps over groups, which ONNX has never had.
        raise
    assert_same(ours, theirs)
    return True


@pytest.mark.parametrize(("generate", "least"), [(serialised, 1), (merged, 1), (damaged, 0.1)])
def test_it_gives_what_protobuf_gives(generate, least):
    deadline, seed, decoded = time.monotonic() + SECONDS / 3, 0, 0
    while seed < (1000 if generate is damaged else 150) or time.monotonic() < deadline:
        try:
            decoded += agrees(generate(random.Random(seed)))
        except BaseException as error:
            error.add_note(f"From seed {seed}.")
            raise
        seed += 1
    assert decoded >= least * seed
    assert decoded < seed or generate is not damaged


def test_every_declared_field_is_one_of_onnx():
    compared = set()

    def compare(ours, descriptor):
        if ours is Unread or (ours, descriptor) in compared:
            return
        compared.add((ours, descriptor))
        for name, annotation in ours.__annotations__.items():
            inner = descriptor.fields_by_name[name].message_type
            if inner and annotation not in ("None", "Sequence[bytes]"):
                compare(classes[annotation.removeprefix("Sequence[").rstrip("]")], inner)

    classes = {each.__name__: each for each in Message.__subclasses__()}
    compare(ModelProto, onnx.ModelProto.DESCRIPTOR)
    assert {ours for ours, _ in compared} == set(classes.values()) - {Unread}


def test_a_list_may_be_packed_in_part():
    dims = b"\x08\x02" + inside([1], b"\x03\x04") + b"\x08\x05"
    assert agrees(data := inside([7, 5], dims))
    assert decode(ModelProto, data).graph.initializer[0].dims.tolist() == [2, 3, 4, 5]


def test_messages_too_small_for_the_scan_still_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIELDS", 100)
    with pytest.raises(InvalidGraph, match="more than 100 nodes, tensors and other entries"):
        load_model(inside([7, 1], inside([5]) * 200))


@pytest.mark.parametrize(
    "node",
    [
        pytest.param(inside([1], b"\xff\xc3") + inside([3], b"\xed\xa0\x80"), id="not UTF-8"),
        pytest.param(b"\x18\x07\x25abcd" + inside([3], b"n"), id="wrong wire types"),
        pytest.param(b"\xf8\xff\xff\xff\x0f\x01", id="the largest field number"),
        pytest.param(b"\x9a\x80\x00\x81\x80\x00n", id="padded tag and length"),
        pytest.param(inside([5], b"\x18" + b"\xff" * 9 + b"\x7f"), id="more than 64 bits"),
        pytest.param(inside([5], b"\x3dabcd" + inside([7]) + b"\x3defgh"), id="unpacked floats"),
    ],
)
def test_legal_oddities_read_as_in_protobuf(node):
    assert_same(decode(ModelProto, data := inside([7, 1], node)), onnx.ModelProto.FromString(data))


@pytest.mark.parametrize(
    ("node", "fault"),
    [
        (b"\x0a" + b"\xff" * 9 + b"\x01", "a field ends after its message does"),
        (b"\x18" + b"\xff" * 10 + b"\x01", "a number does not end"),
        (inside([5, 8], b"\x80"), "a number does not end"),
        (inside([5, 7], b"abcde"), "a packed list ends within a number"),
        (b"\x80\x80\x80\x80\x10\x01", "a field has no number"),
        (b"\x5b\x5c", "a field has no known wire type"),  # A group, which ONNX has never had.
        (inside([5, 14, *[4, 1] * 60]), "nested too deeply"),
    ],
)
def test_a_fault_too_deep_for_the_scan_is_named(node, fault):
    with pytest.raises(InvalidGraph if "nested" in fault else InvalidProtobuf, match=fault):
        load_model(inside([7, 1], node))
