"""The layer as an nn.Module."""
