"""llama.cpp through its low-level API. A context belongs to one thread."""
