"""Groups of ranks, their set-up and their transports. Nothing here needs a framework."""
