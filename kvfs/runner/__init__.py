"""The one request path: match, restore, compute, save, generate."""
