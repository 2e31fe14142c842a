"""Changing a model's layers into ours and back, and joining them with their activations."""
