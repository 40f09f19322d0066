"""Makes a device out of a library that follows the Python array API standard.

Nodes are claimed, scheduled and planned as for any kernel table. But the values between them are
the library's own arrays, and a plan is a flat list of calls into the library.
"""

from ortcore_providers._kernels.arrays.backend import ArrayBackend
from ortcore_providers._kernels.arrays.device import ArrayDevice
from ortcore_providers._kernels.arrays.library import ArrayLibrary
from ortcore_providers._kernels.arrays.table import ArrayOperation, ArrayTable

__all__ = ["ArrayBackend", "ArrayDevice", "ArrayLibrary", "ArrayOperation", "ArrayTable"]
