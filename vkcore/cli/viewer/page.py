"""The page that `vkcore inspect --html` writes: one file, with no script and nothing to fetch."""

from html import escape

from vkcore.cli.summary import Section, headline
from vkcore.cli.viewer.picture import draw
from vkcore.program.program import Program

_STYLE = """
:root { color-scheme: light dark; --faint: color-mix(in srgb, CanvasText 62%, Canvas); }
body { margin: 0; padding: 1.5rem; font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.4rem; }
h2 { margin: 1.4rem 0 .4rem; font-size: 1rem; }
p { margin: .3rem 0; color: var(--faint); }
main { display: flex; flex-wrap: wrap; gap: 0 2rem; align-items: flex-start; }
aside { flex: 1 1 22rem; min-width: 0; }
section { flex: 9 1 44rem; min-width: 0; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { padding: .2rem .8rem .2rem 0; text-align: left; vertical-align: top; overflow-wrap: break-word; }
th { color: var(--faint); font-weight: normal; }
td { border-top: 1px solid color-mix(in srgb, CanvasText 12%, Canvas); }
.number { text-align: right; white-space: nowrap; }
.scrolls { overflow-x: auto; }
ul { position: sticky; top: 0; display: flex; flex-wrap: wrap; gap: .4rem; margin: 0; padding: .5rem 0;
     background: Canvas; }
li { list-style: none; padding: .1rem .6rem; border: 1.5px solid var(--own); border-radius: 6px;
     background: color-mix(in srgb, var(--own) 18%, Canvas); }
svg { display: block; margin: auto; max-width: 100%; font-family: ui-monospace, monospace; }
path { fill: none; stroke: var(--faint); }
rect { fill: color-mix(in srgb, var(--own) 18%, Canvas); stroke: var(--own); stroke-width: 1.5; }
text { fill: CanvasText; font-size: 12px; font-weight: 600; }
.small { fill: var(--faint); font-size: 10px; font-weight: normal; }
.count { text-anchor: end; }
"""


def render(name: str, program: Program, sections: list[Section]) -> str:
    picture, colours = draw(program)
    legend = "".join(f'<li style="--own:{colour}">{escape(owner)}</li>' for owner, colour in colours.items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(name)}</title>
<style>{_STYLE}</style>
<h1>{escape(name)}</h1>
<p>{escape(headline(program))}</p>
<main>
<aside>{"".join(_table(section) for section in sections if section.rows)}</aside>
<section>
<h2>Graph</h2>
<p>Data flows down. A stack stands for the same op in repeated layers. Weights, buffers and sizes are not drawn:
point at an op to see all that it reads.</p>
<ul>{legend}</ul>
<div class="scrolls">{picture}</div>
</section>
</main>
</html>
"""


def _table(section: Section) -> str:
    styles = [' class="number"' * name.startswith(">") for name in section.columns]

    def row(tag: str, cells: list[object]) -> str:
        marked = (f"<{tag}{style}>{escape(str(cell))}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return f"<tr>{''.join(marked)}</tr>\n"

    head = row("th", [name.lstrip(">") for name in section.columns])
    body = "".join(row("td", list(cells)) for cells in section.rows)
    return f'<h2>{escape(section.title)}</h2>\n<div class="scrolls"><table>\n{head}{body}</table></div>\n'
