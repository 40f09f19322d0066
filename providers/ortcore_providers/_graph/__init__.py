"""Types, constants, nodes and graphs, and writing a graph back as ONNX."""
