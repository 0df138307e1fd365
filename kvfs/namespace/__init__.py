"""What the names, asks and copies in a mount mean. entries/ is the tree as callers see it."""
