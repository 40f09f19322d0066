"""Writes docs/operators.md from the providers' kernel tables: `make docs-generated`."""

from pathlib import Path

import onnx

from ortcore_cpu import _types
from ortcore_cpu._table import all_entries
from ortcore_providers import OPSET, PRIMITIVES
from ortcore_providers._lowerings.index import lowered_operators
from ortcore_providers._simulated.kernels import known_operators

PATH = Path(__file__).parents[2] / "docs" / "operators.md"

DOMAINS = {"": "The default domain", "ai.onnx.ml": "ai.onnx.ml", "com.microsoft": "com.microsoft"}
GROUPS = {"floats": _types.FLOATS | _types.HALVES, "integers": _types.INTEGERS}

INTRODUCTION = f"""\
# Operators

`make docs-generated` generates this page from the kernel tables.

Models of opset 7 to {OPSET} are converted to opset {OPSET} as they load, so each operator is
listed once. A kernel may still decline a node for its attributes; `ortcore explain` says why.

| In the CPU column | Meaning |
| --- | --- |
| native | C++ steps |
| NumPy | Runs inside the CPU's partition, but holds the GIL |
| function | Runs as its lowering, or the body by which ONNX defines it |
| reference | Left to the slow reference provider, with a warning |

Types are those of the main input. "floats" are float16, bfloat16, float32 and float64, and
"integers" are signed and unsigned, of 8 to 64 bits. Where none are listed, all work.

A device with no kernel for an operator that is marked "lowered" runs it as
[primitives](primitives.md).
"""


def device_operators():
    """The operators of each provider that has a column."""
    return {"Simulated": set(known_operators())}


def describe_types(types):
    if types is None or types >= _types.ANY:
        return ""
    if types >= _types.MOVABLE:
        return "any of a byte or more"
    words = [name for name, group in GROUPS.items() if types >= group]
    rest = types.difference(*(GROUPS[word] for word in words))
    return ", ".join(words + [str(each) for each in sorted(rest)])


def describe_cpu(entries, schema):
    if not entries:
        has_body = schema and (schema.has_function or schema.has_context_dependent_function)
        return "function" if has_body else "reference", ""
    kinds = dict.fromkeys("NumPy" if entry.numpy else "native" for entry in entries)
    accepted = [entry.accepted_types for entry in entries]
    types = None if None in accepted else frozenset().union(*accepted)
    return ", else ".join(kinds), describe_types(types)


def render():
    entries, devices = all_entries(), device_operators()
    roles = dict.fromkeys(lowered_operators(), "lowered") | dict.fromkeys(PRIMITIVES, "primitive")
    schemas = {
        f"{schema.domain}.{schema.name}".lstrip("."): schema
        for schema in onnx.defs.get_all_schemas()
    }
    # The loader turns these into constants and into the operators that replaced them.
    names = (schemas.keys() | entries.keys()) - {"Constant", "Scatter", "Upsample"}
    lines = [INTRODUCTION]
    for domain, title in DOMAINS.items():
        chosen = sorted(name for name in names if name.rpartition(".")[0] == domain)
        columns = [device for device, taken in devices.items() if taken.intersection(chosen)]
        rows = [["Operator", "CPU", "Types on the CPU", "Other devices", *columns]]
        rows.append(["---"] * len(rows[0]))
        for name in chosen:
            marks = ["yes" if name in devices[device] else "" for device in columns]
            cpu = describe_cpu(entries.get(name), schemas.get(name))
            rows.append([name.rpartition(".")[2], *cpu, roles.get(name, ""), *marks])
        lines += [f"## {title}\n", *(f"| {' | '.join(row)} |" for row in rows), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
