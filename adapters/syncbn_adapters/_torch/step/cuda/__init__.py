"""What only CUDA tensors use: kernels compiled at run time, and the late check of headers."""
