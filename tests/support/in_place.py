"""Binds states over themselves, and counts the pages of memory that a run touches."""

import ctypes
import mmap

import numpy as np

import ortcore


def bind_in_place(session, feed, states, runtime=ortcore, device="cpu", place=None):
    """Return a binding, and its input values. `states` gives the input under each such output.

    On the CPU the values share the arrays of `feed`. `place(array)` makes them in some other way.
    """
    binding = session.io_binding()
    place = place or (lambda x: runtime.OrtValue.ortvalue_from_numpy(x, device))
    values = {name: place(x) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in states:
            binding.bind_ortvalue_output(output.name, values[states[output.name]])
        else:
            binding.bind_output(output.name)
    return binding, values


def untouched_zeros(shape, dtype):
    """Zeros in shared memory, where a page exists only once it has been read or written."""
    pages = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def touched_pages(array):
    flags = np.zeros(-(-array.nbytes // mmap.PAGESIZE), np.uint8)
    start, target = (ctypes.c_void_p(each.ctypes.data) for each in (array, flags))
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(array.nbytes), target) == 0
    return int((flags & 1).sum())
