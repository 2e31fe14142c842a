"""The parts of `syncbn_adapters.mxnet`."""
