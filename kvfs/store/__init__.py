"""Blobs of saved state, the holds that keep them, the quota and the remote."""
