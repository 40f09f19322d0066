"""The bridge to onnxruntime: ortcore's providers run in it, and its providers run in ortcore."""
