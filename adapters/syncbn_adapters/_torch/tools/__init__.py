"""The public functions beside the layer and its conversion."""
