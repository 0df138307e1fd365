"""The FUSE layer: inodes, handles, interrupts and errnos."""
