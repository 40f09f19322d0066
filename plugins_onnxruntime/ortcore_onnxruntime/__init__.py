"""The bridge to onnxruntime: ortcore's providers run in it, and its providers run in ortcore."""

from ortcore_onnxruntime._outbound import get_ep_name, get_library_path

__all__ = ["get_ep_name", "get_library_path"]
