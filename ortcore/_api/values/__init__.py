"""Tensors and the other values that scripts hold.

A session that is only fed arrays needs none of these names, so they are imported on first use.
"""

from typing import TYPE_CHECKING

from ortcore_providers._for_core import import_on_use

__all__ = ["OrtValue", "SparseTensor", "from_dlpack_object", "is_dlpack_object"]

if TYPE_CHECKING:
    from ortcore._api.values.dlpack import from_dlpack_object, is_dlpack_object
    from ortcore._api.values.sparse import SparseTensor
    from ortcore._api.values.value import OrtValue
else:
    __getattr__ = import_on_use(__name__, "value", "sparse", "dlpack")
