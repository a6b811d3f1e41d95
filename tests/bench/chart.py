"""Draws lines per CPU second, for each job and program, as an SVG."""

ROW, LEFT, WIDTH = 20, 250, 420


def draw(jobs: dict[str, dict[str, float]]) -> str:
    most, y = max(speed for speeds in jobs.values() for speed in speeds.values()), 2 * ROW
    shapes = [f'<text x="10" y="{ROW}" font-weight="bold">Million lines per CPU second</text>']
    for job, speeds in jobs.items():
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{job}</text>')
        for program, speed in speeds.items():
            length, colour = round(WIDTH * speed / most), "#1f6feb" if "edge-agent" in program else "#8c959f"
            shapes.append(
                f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{program}</text>'
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 5}" fill="{colour}"/>'
                f'<text x="{LEFT + length + 6}" y="{y + 12}">{speed / 1e6:.2f}</text>'
            )
            y += ROW
        y += ROW // 2
    size = f'width="{LEFT + WIDTH + 50}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
