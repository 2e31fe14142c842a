"""The parts of `syncbn_adapters.jax`."""
