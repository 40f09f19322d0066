"""Speed and memory beside onnxruntime. Run `python -m benchmarks`; see docs/performance.md."""
