"""The parts of cuBLASLt and cuDNN that the kernels use, through ctypes."""
