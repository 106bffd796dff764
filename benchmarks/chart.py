"""Tokens a second as an SVG bar chart."""

from html import escape
from itertools import cycle

_COLOURS = ("#1f6fb2", "#d9822b", "#9aa3ab", "#3f9b6e", "#8a63b8")
_LEFT, _TOP, _BAR, _GAP, _SPAN = 90, 64, 18, 14, 480


def draw(title: str, rates: dict[str, dict[str, float]]) -> str:
    """`rates` has each engine's figure for each workload."""
    engines = dict.fromkeys(engine for row in rates.values() for engine in row)
    colours = dict(zip(engines, cycle(_COLOURS)))
    scale = _SPAN / max(1, *(max(row.values()) for row in rates.values()))
    parts = [_text(12, 22, title, 'font-weight="bold"')]
    for place, (engine, colour) in enumerate(colours.items()):
        x = _LEFT + 110 * place
        parts += [_box(x, 34, 12, 12, colour), _text(x + 17, 45, engine)]
    y = _TOP
    for workload, row in rates.items():
        parts.append(_text(_LEFT - 8, y + _BAR * len(row) / 2 + 4, workload, 'text-anchor="end"'))
        for engine, rate in row.items():
            parts.append(_box(_LEFT, y, rate * scale, _BAR - 2, colours[engine]))
            parts.append(_text(_LEFT + rate * scale + 5, y + 13, f"{rate:,.0f}"))
            y += _BAR
        y += _GAP
    width = _LEFT + _SPAN + 70
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}"'
    head += ' font-family="sans-serif" font-size="13">'
    return "\n".join([head, _box(0, 0, width, y, "white"), *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'
