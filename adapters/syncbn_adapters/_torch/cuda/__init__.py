"""What only CUDA tensors use: the per-channel work as single kernels, and the late check of headers."""
