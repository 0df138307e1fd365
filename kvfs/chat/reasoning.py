"""How models set their reasoning apart from their answer."""

from typing import NamedTuple


class Style(NamedTuple):
    sign: str  # a template that contains this uses the style
    opens: str
    closes: str
    skipped: str = ""  # opens an answer that has no reasoning before it


_FINAL = "<|channel|>final<|message|>"
_STYLES = (
    Style("<think>", "<think>", "</think>"),
    Style("<seed:think>", "<seed:think>", "</seed:think>"),
    Style("[THINK]", "[THINK]", "[/THINK]"),
    Style("<|channel>", "<|channel>thought", "<channel|>"),
    Style(_FINAL, "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL),
)


def style_of(template_source: str) -> Style:
    """Many templates never mention the commonest style, though their models use it."""
    return next((style for style in _STYLES if style.sign in template_source), _STYLES[0])
