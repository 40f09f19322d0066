"""Writes the table of ONNX's schemas that ortcore reads in place of importing `onnx`."""

import re
from pathlib import Path

from onnx import defs, helper

from ortcore_providers._graph.schemas import TABLE

PATH = Path(TABLE)


def parameter(formal):
    option = formal.option.name.lower() if formal.is_homogeneous else "mixed"
    assert formal.is_homogeneous or formal.option.name == "Variadic"
    return formal.name, formal.type_str, option


def type_names(formal):
    return " ".join(sorted(re.sub(r"^tensor\((\w+)\)$", r"\1", each) for each in formal.types))


def plain(value):
    if isinstance(value, list):
        return tuple(map(plain, value))
    return value.decode() if isinstance(value, bytes) else value


def joined(items):
    assert not any(mark in field for item in items for field in item for mark in ":;")
    return ";".join(map(":".join, items))


def arguments(schema):
    attributes = sorted(schema.attributes.items())
    defaults = {
        name: plain(helper.get_attribute_value(each.default_value))
        for name, each in attributes
        if each.default_value.type
    }
    return (
        joined([parameter(each) for each in schema.inputs]),
        joined([parameter(each) for each in schema.outputs]),
        f"{schema.min_input} {schema.max_input} {schema.min_output} {schema.max_output}",
        joined({f.type_str: type_names(f) for f in schema.inputs + schema.outputs}.items()),
        joined([(name, each.type.name) for name, each in attributes]),
        repr(defaults) if defaults else "",
        " ".join(name for name, each in attributes if each.required),
        "deprecated" if schema.deprecated else "",
    )


def render():
    schemas = {
        (f"{each.domain}.{each.name}".lstrip("."), each.since_version): each
        for each in defs.get_all_schemas_with_history()
        if not each.domain or each.domain.startswith("ai.onnx.")
    }
    return "".join(
        "|".join([name, str(version), *arguments(schema)]) + "\n"
        for (name, version), schema in sorted(schemas.items())
    )


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
