"""Start-up and shutdown: wires the rest together."""
