"""One call of a layer: what it decides, which route it takes, and how a checkpoint repeats it."""
