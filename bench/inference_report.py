"""The table and the chart of inference.py's results."""

from statistics import median
from typing import Any

from common import ratio, summary

Row = dict[str, Any]


def best_peer(row: Row) -> str | None:
    peers = [name for name in row["samples"] if name != "ggkit"]
    return max(peers, key=lambda name: median(row["samples"][name])) if peers else None


def speedup(row: Row) -> float:
    return ratio(row["samples"]["ggkit"], row["samples"][best_peer(row)])


def share_of_ceiling(name: str, row: Row, rows: list[Row]) -> str:
    """Against the best that the machine showed at any time, since a shared host is often slower."""
    key = "read_gb_s" if name.startswith("decode") else "int8_gmac_s"
    if not row["share"]:
        return ""
    return f"{median(row['samples']['ggkit']) * row['share'] * row[key] / max(other[key] for other in rows):.0%}"


def table(rows: dict[str, Row]) -> str:
    ceilings = list(rows.values())
    lines = [
        f"{ceilings[0]['kernels']} kernels, {ceilings[0]['threads']} threads; ceilings: "
        f"{summary([row['read_gb_s'] for row in ceilings])} GB/s, "
        f"{summary([row['int8_gmac_s'] or 1e-9 for row in ceilings])} billion int8 multiply-adds a second\n",
        "| Work | Layers | ggkit, tokens/s | Of ceiling | Fastest peer | Tokens/s | Ratio | Target |",
        "|---|--:|--:|--:|---|--:|--:|--:|",
    ]
    for name, row in rows.items():
        ours, peer = row["samples"]["ggkit"], best_peer(row)
        cells = [name, row["layers"] or "", summary(ours), share_of_ceiling(name, row, ceilings)]
        cells += [peer, summary(row["samples"][peer]), f"**{speedup(row):.2f}**"] if peer else ["", "", ""]
        lines.append("| " + " | ".join(map(str, [*cells, row["target"]])) + " |")
    return "\n".join(lines)


def chart(rows: dict[str, Row]) -> str:
    """A bar for each ratio."""
    rows = {name: row for name, row in rows.items() if best_peer(row)}
    left, top, pitch, width = 210, 34, 17, 720
    unit = (width - left - 50) / max([1.5, *map(speedup, rows.values())])
    bottom = top + pitch * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 22}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20" font-size="14">Speed relative to the fastest peer</text>',
    ]
    for i, (name, row) in enumerate(rows.items()):
        y, length = top + pitch * i, unit * speedup(row)
        colour = "#5b9bd5" if name.startswith("decode") else "#e8a04c"
        parts.append(
            f'<text x="{left - 6}" y="{y + 11}" text-anchor="end">{name}</text>'
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>'
            f'<text x="{left + length + 5:.0f}" y="{y + 11}">{speedup(row):.2f}</text>'
        )
    parts.append(
        f'<path d="M{left + unit:.0f} {top - 4}V{bottom}" stroke="#555" stroke-dasharray="3"/>'
        f'<text x="{left + unit:.0f}" y="{bottom + 14}" text-anchor="middle">the peer</text></svg>\n'
    )
    return "\n".join(parts)
