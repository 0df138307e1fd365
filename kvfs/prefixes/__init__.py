"""What a write, link or delete means: sources, asks, pins, imports and /auto."""
