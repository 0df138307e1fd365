"""Which models there are, each with its prompts and its runner."""
