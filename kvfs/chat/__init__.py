"""Chat templates in; reasoning and tool calls out. Works on text, and knows no model."""
