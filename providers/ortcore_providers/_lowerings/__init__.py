"""Expresses operators in simpler ones, ending at `PRIMITIVES`.

`families` holds one lowering for each operator, and `index` finds and applies it. A lowering is
written with the `builder`, which knows the shapes so far, and does arithmetic on `sizes`.
"""
