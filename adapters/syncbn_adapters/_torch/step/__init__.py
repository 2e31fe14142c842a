"""The work of one training step on this rank's tensors, for each kind of device."""
