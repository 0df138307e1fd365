"""Real coding agents against kvfs. scripts/try-agents runs it."""
