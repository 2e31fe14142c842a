"""Synchronised batch norm for each runtime. Import the adapter you need: this package itself loads no framework."""
