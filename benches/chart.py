"""Draws docs/speed.svg from docs/benchmarks.md: a dot for each row, against its fastest peer."""

import math
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, WIDTH, ROW, TOP = 190, 560, 34, 50
TICKS = (0.03, 0.1, 0.5, 1, 2, 5, 10, 100)
COLOURS = {True: "#1f77b4", False: "#d95f02"}


Sections = dict[str, list[tuple[str, float]]]


def speedups(page: str) -> Sections:
    """By section and work, how many times faster Weightplane is. Rows that compare sizes are left out."""
    sections: Sections = {}
    section = ""
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if line.startswith("## "):
            section = line[3:]
        elif len(cells) == 6 and cells[4].endswith(("us", "ms", " s")):
            # A row with no name is another peer for the one above.
            rows = sections.setdefault(section, [])
            work, least = (cells[0], math.inf) if cells[0] else rows.pop()
            rows.append((work, min(least, 1 / float(cells[5]))))
    return sections


def place(speedup: float) -> float:
    share = math.log(speedup / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + WIDTH * min(max(share, 0), 1), 1)


def draw(sections: Sections) -> str:
    bottom = TOP + ROW * len(sections)
    size = f'width="{LEFT + WIDTH + 30}" height="{bottom + 30}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        f'<text x="{LEFT}" y="26" font-size="15">Speed over the fastest peer, row by row</text>',
    ]
    for tick in TICKS:
        x, colour = place(tick), "#444" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick}x</text>')
    for index, (section, rows) in enumerate(sections.items()):
        y = TOP + ROW * index + ROW // 2
        parts.append(f'<text x="{LEFT - 14}" y="{y + 4}" text-anchor="end">{escape(section)}</text>')
        for number, (work, speedup) in enumerate(rows):
            parts.append(
                f'<circle cx="{place(speedup)}" cy="{y + (number % 3 - 1) * 6}" r="4" opacity="0.7" '
                f'fill="{COLOURS[speedup >= 1]}"><title>{escape(work)}: {speedup:.2f}x</title></circle>'
            )
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(speedups((DOCS / "benchmarks.md").read_text())))
