"""Users' directories and files, kept in SQLite. Knows no model."""
