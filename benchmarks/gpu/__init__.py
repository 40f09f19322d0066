"""The GPU benchmark, and the networks that it shares with the CUDA provider's tests."""
