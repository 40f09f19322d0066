"""How shaders see each element type.

WGSL has only 32-bit numbers. So every integer and bool is loaded as a `vec2u`, the low and high
words of its 64-bit value, and is cut back to its width when it is stored. `integers.wgsl` does
arithmetic on those. The types that are only moved are treated as unsigned integers of their width.
"""

from __future__ import annotations

from ortcore_providers import ElementType

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
NUMBERS = ["float32", *INTEGERS]
COMPUTED = [*NUMBERS, "bool"]
MOVED = [*COMPUTED, "float16", "bfloat16", "float64"]


def family(element_type: ElementType) -> str:
    """Return the prefix of the library's functions for a type: float, int or uint."""
    if element_type is ElementType.FLOAT:
        return "float"
    return "int" if element_type.dtype.kind == "i" else "uint"


def scalar(element_type: ElementType) -> str:
    """Return the WGSL type of a loaded element."""
    return "f32" if element_type is ElementType.FLOAT else "vec2u"


def declare(number: int, name: str, element_type: ElementType, writable: bool) -> str:
    """Declare a binding, with `get_NAME(i)` and, if it is writable, `set_NAME(i, value)`."""
    bits, loaded = element_type.bits, scalar(element_type)
    stored, load, store = loaded, f"{name}[i]", f"{name}[i] = value;"
    if loaded == "vec2u" and bits < 64:
        stored, word, store = "u32", load, f"{name}[i] = value.x;"
        shift = f"u32(i % {32 // bits} * {bits})"
        if bits < 32:
            word = f"{name}[i / {32 // bits}]"
        if bits < 32 and writable:  # Other invocations write the rest of the word.
            stored, mask = "atomic<u32>", f"{2**bits - 1}u"
            store = f"""
                atomicAnd(&{word}, ~({mask} << {shift}));
                atomicOr(&{word}, (value.x & {mask}) << {shift});"""
            word = f"atomicLoad(&{word})"
        load = f"vec2u(extractBits({word}, {shift}, {bits}u), 0)"
        if family(element_type) == "int":
            load = f"widen(extractBits(bitcast<i32>({word}), {shift}, {bits}u))"
    access = "read_write" if writable else "read"
    setter = f"fn set_{name}(i: i32, value: {loaded}) {{ {store} }}" if writable else ""
    return f"""
        @group(0) @binding({number}) var<storage, {access}> {name}: array<{stored}>;
        fn get_{name}(i: i32) -> {loaded} {{ return {load}; }} {setter}"""
