"""Draws the time of whole conversations as an SVG bar chart."""

from xml.sax.saxutils import escape

_LABELS, _BARS, _ROW = 400, 300, 30


def chart(rows):
    rows = [row for row in rows if row.measure == "Whole conversations, smollm2"]
    bars = sorted([("kvfs", 1.0), *((row.peer, row.theirs / row.ours) for row in rows)], key=_value)
    width, height = _LABELS + _BARS + 70, _ROW * len(bars) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="14">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="10" y="24" font-weight="bold">Time for whole conversations, '
        "relative to kvfs</text>",
    ]
    for number, (name, value) in enumerate(bars):
        top, length = 40 + number * _ROW, round(_BARS * value / bars[-1][1])
        colour = "#1f6feb" if name == "kvfs" else "#9aa4af"
        parts += [
            f'<text x="{_LABELS - 10}" y="{top + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="22" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 8}" y="{top + 16}">{value:.2f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def _value(bar):
    return bar[1]
