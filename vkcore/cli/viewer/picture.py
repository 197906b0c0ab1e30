"""A program's graph as SVG, coloured by plugin."""

from dataclasses import dataclass
from html import escape

from vkcore.cli import tensors
from vkcore.cli.summary import label
from vkcore.cli.viewer import layout
from vkcore.cli.viewer.folding import Fold, fold
from vkcore.program.graph import Node, Value
from vkcore.program.program import Program
from vkcore.program.report import describe_type, is_cpu_op

_HEIGHT, _ROW, _MARGIN, _STUB = 48, 78, 28, 14
# The width of a letter in monospace fonts of 12 and 10 pixels, and the most letters in a line.
_TITLE_LETTER, _SMALL_LETTER, _LONGEST_LINE = 7.3, 6.1, 40
_HUES = (210, 145, 275, 38, 180, 320, 85, 240, 58, 298, 115, 195)
_FALLBACK, _BORDER = "PyTorch, on the CPU", "input or output"


@dataclass(eq=False)
class _Card:
    lines: list[str]
    owner: str
    tip: str
    words: list[str]  # What a search finds it by.
    count: int = 1

    def __post_init__(self) -> None:
        self.lines = [
            line if len(line) <= _LONGEST_LINE else "\u2026" + line[1 - _LONGEST_LINE :] for line in self.lines
        ]
        width = max(len(self.lines[0]) * _TITLE_LETTER, *(len(line) * _SMALL_LETTER for line in self.lines[1:]))
        self.box = layout.Box(width + 20 + 24 * (self.count > 1))


def draw(program: Program) -> tuple[str, dict[str, str]]:
    """The picture, and its legend, which maps each plugin or other place that runs ops to a CSS colour."""
    cards = _cards(program)
    plugins = sorted({card.owner for card in cards} - {_FALLBACK, _BORDER})
    colours = {plugin: f"hsl({_HUES[number % len(_HUES)]} 65% 45%)" for number, plugin in enumerate(plugins)}
    colours |= {_FALLBACK: "hsl(0 80% 50%)"} if program.report.cpu_ops else {}
    colours[_BORDER] = "hsl(0 0% 50%)"
    rows = layout.place([card.box for card in cards])
    boxes = [box for row in rows for box in row]
    width = max((box.x + box.width / 2 for box in boxes), default=0) + 2 * _MARGIN
    height = len(rows) * _ROW + _MARGIN
    parts = [*_edges(cards, boxes), *(_card(card, colours[card.owner]) for card in cards)]
    frame = f'width="{width:.0f}" height="{height}" viewBox="{-_MARGIN} {-_MARGIN} {width:.0f} {height}"'
    return f'<svg role="img" aria-label="The graph" {frame}>\n' + "\n".join(parts) + "\n</svg>", colours


def _cards(program: Program) -> list[_Card]:
    cards: list[_Card] = []
    homes: dict[Value, _Card] = {}

    def add(card: _Card, reads: list[Value]) -> _Card:
        card.box.sources = list(dict.fromkeys(homes[value].box for value in reads if value in homes))
        cards.append(card)
        return card

    def border(kind: str, name: str, value: Value) -> _Card:
        lines = [name, describe_type(value), kind]
        return _Card(lines, _BORDER, "\n".join(lines), lines)

    for name, value in tensors.named_inputs(program).items():
        homes[value] = add(border("input", name, value), [])
    for item in fold([node for node in program.graph.nodes if not _only_prepares_weights(node)]):
        card = add(_op_card(item), item.node.inputs)
        homes |= {value: card for member in item.members for value in member.outputs}
    for name, value in tensors.named_outputs(program).items():
        add(border("output", name, value), [value])
    return cards


def _only_prepares_weights(node: Node) -> bool:
    return node.place == "gpu" and bool(node.inputs) and all(value.is_constant for value in node.inputs)


def _stored(value: Value) -> Value:
    """The weight that `value` was prepared from, or else `value` itself."""
    return value.producer.inputs[0] if value.producer and _only_prepares_weights(value.producer) else value


def _op_card(item: Fold) -> _Card:
    node = item.node
    owner = _FALLBACK if is_cpu_op(node) else node.plugin or "Python"
    types = ", ".join(map(describe_type, node.outputs))
    reads = [f"reads {_stored(value).name}: {describe_type(value)}" for value in node.inputs]
    tip = [f"{label(node)} ({owner})", ".".join(item.scope), node.reason, *reads, types and f"gives {types}"]
    title = label(node).replace("aten.", "").replace(".default", "")
    words = [label(node), owner, types, *(member.scope for member in item.members)]
    words += [v.name for member in item.members for v in map(_stored, member.inputs) if v.data is not None]
    used = ", ".join(describe_type(value) for value in node.outputs if value.users) or types
    return _Card([title, used, ".".join(item.scope)], owner, "\n".join(filter(None, tip)), words, len(item.members))


def _edges(cards: list[_Card], boxes: list[layout.Box]) -> list[str]:
    """A path for each card's chain of lanes and for each thing that a card reads. `boxes` are in order of rows."""
    numbers = {card.box: number for number, card in enumerate(cards)}  # A lane gets the number of the card it is from.
    trunks: dict[int, list[str]] = {}
    paths = []
    for box in boxes:
        for source in box.sources:
            if box.width:
                kind = "direct" if source.width else "branch"
                paths.append(_path(kind, numbers[source], numbers[box], _curve(source, box)))
            else:
                numbers[box] = numbers[source]
                trunks.setdefault(numbers[box], []).append(f"{_curve(source, box)}v{_HEIGHT}")
        for source in box.far_sources:
            stubs = f"M{source.x + _STUB:.0f} {source.row * _ROW + _HEIGHT}l{_STUB} {_STUB}"
            stubs += f"M{box.x - _STUB:.0f} {box.row * _ROW}l-{_STUB} -{_STUB}"
            paths.append(_path("far", numbers[source], numbers[box], stubs))
    return paths + [_path("trunk", number, None, "".join(steps)) for number, steps in trunks.items()]


def _path(kind: str, source: int, target: int | None, steps: str) -> str:
    return f'<path class="{kind}" data-from="{source}" data-to="{"" if target is None else target}" d="{steps}"/>'


def _curve(source: layout.Box, target: layout.Box) -> str:
    top, bottom = source.row * _ROW + _HEIGHT, target.row * _ROW
    start, middle, end = round(source.x), (top + bottom) // 2, round(target.x)
    return f"M{start} {top}C{start} {middle} {end} {middle} {end} {bottom}"


def _card(card: _Card, colour: str) -> str:
    width = card.box.width
    sheets = (6, 3, 0) if card.count > 1 else (0,)
    parts = [f'<rect x="{at}" y="{at}" width="{width:.0f}" height="{_HEIGHT}" rx="6"/>' for at in sheets]
    parts += [
        f'<text class="{style}" x="10" y="{y}">{escape(line)}</text>'
        for line, style, y in zip(card.lines, ("op", "small", "small"), (16, 29, 41), strict=True)
    ]
    if card.count > 1:
        parts.append(f'<text class="count" x="{width - 6:.0f}" y="16">\u00d7{card.count}</text>')
    corner = f"translate({card.box.x - width / 2:.0f} {card.box.row * _ROW})"
    attributes = f'transform="{corner}" style="--own:{colour}" data-words="{escape(" ".join(card.words))}"'
    return f"<g {attributes}><title>{escape(card.tip)}</title>{''.join(parts)}</g>"
