"""The `kvfs` command."""

from kvfs.cli.commands import main

__all__ = ["main"]
