"""The protocols. Each has a file for its requests, and one for its replies."""
