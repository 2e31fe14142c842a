"""The per-channel work between two passes: the exchange, the merge, the buffers and the parameters' gradients."""
