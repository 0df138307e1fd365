"""A source, its records and its prefill."""
