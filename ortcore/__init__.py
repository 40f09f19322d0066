"""An ONNX inference runtime in which every device is a plugin."""
