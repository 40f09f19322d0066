"""What only programs written for onnxruntime need. None of it is part of ortcore's own surface."""
