"""The files and directories that a mount shows, and what each call on them does."""
