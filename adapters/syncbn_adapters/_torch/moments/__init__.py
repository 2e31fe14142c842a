"""`moments`: the layer's exchange by itself, for other norms."""
