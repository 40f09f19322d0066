"""The stand-in for the `onnxruntime` package. None of it is part of ortcore's own API."""
