"""Synchronised batch norm for each runtime. Import the adapter you need: this package itself loads no framework."""

__version__ = "0.4.0"
