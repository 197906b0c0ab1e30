"""The page that `vkcore inspect --html` writes: one file, with nothing to fetch."""

from base64 import b64encode
from hashlib import sha256
from html import escape
from pathlib import Path

from vkcore.cli.summary import Section, headline
from vkcore.cli.viewer.picture import draw
from vkcore.program.program import Program


def render(name: str, program: Program, sections: list[Section]) -> str:
    picture, colours = draw(program)
    legend = "".join(f'<li style="--own:{colour}">{escape(owner)}</li>' for owner, colour in colours.items())
    style, script = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".css", ".js"))
    # The browser runs this one script and no other, whatever names the file holds.
    digest = b64encode(sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(name)}</title>
<style>{style}</style>
<aside>
<h1>{escape(name)}</h1>
<p>{escape(headline(program))}</p>
{"".join(_table(section) for section in sections if section.rows)}
</aside>
<main>
<header>
<nav>
<input id="search" type="search" aria-label="Search" placeholder="Find an op, module, weight or shape">
<output id="found"></output>
<button id="zoom-out" aria-label="Zoom out">&minus;</button>
<button id="zoom-in" aria-label="Zoom in">+</button>
<button id="fit">Fit width</button>
</nav>
<ul id="legend">{legend}</ul>
<p>Data flows down. A stack is the same op in repeated layers, and a dashed stub leads to an op far away.
Click an op to see all that it reads, weights too. Drag to move, and Ctrl+scroll to zoom.</p>
</header>
<div id="view" tabindex="0">{picture}</div>
<div id="details" hidden><div id="about"></div><div id="sources"></div><div id="readers"></div></div>
</main>
<script>{script}</script>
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
