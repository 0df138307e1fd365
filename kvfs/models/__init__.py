"""A model with its prompts, its runner and its remote."""
