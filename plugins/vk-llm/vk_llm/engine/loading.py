"""Loads a program from `compile_engine`, with as much memory as its sequences should have."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

import vkcore
from vk_llm.abilities import ANY_DISTANCE, CONTEXT_SIZE, Abilities
from vk_llm.engine.engine import Engine
from vk_llm.engine.layout import PAGE_COUNT, SLOT_COUNT, STATE_COUNT, Layout
from vk_llm.engine.memory import Memory, PagedMemory, SingleMemory, StateMemory
from vk_llm.engine.pages import PageTable
from vk_llm.engine.runner import Runner
from vk_llm.history import History
from vkcore import VkcoreError

# Pages, and states, each take at most this share of the memory that the weights leave, unless one sequence needs more.
_SHARE = 0.4
_FEWEST_SNAPSHOTS = 2


def load_engine(
    program: Path | vkcore.Program,
    metadata: Mapping[str, str],
    context: int,
    parallel: int,
    cache_tokens: int | None = None,
    device: int | str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Engine:
    """`metadata` is the program's, which is needed before it is loaded."""
    abilities, layout = Abilities.read(metadata), Layout.read(metadata)
    assert abilities
    if not layout.page_size:
        parallel = 1
        sizes = {CONTEXT_SIZE: context} if abilities.min_context < abilities.max_context else {}
    else:
        weight_bytes = program.stat().st_size if isinstance(program, Path) and program.is_file() else 0
        room = int(_SHARE * (vkcore.device_memory(device)[1] - weight_bytes))
        while parallel > 1 and _state_count(parallel) * layout.state_bytes > room:
            parallel -= 1
        pages, states = 1 + _page_count(layout, context, parallel, cache_tokens, room), _state_count(parallel)
        sizes = {SLOT_COUNT: parallel}
        sizes |= {PAGE_COUNT: pages} if layout.page_bytes else {}
        sizes |= {STATE_COUNT: states} if layout.state_bytes else {}
    model = vkcore.load(program, device, progress=progress, sizes=sizes)
    memory: Memory
    if not layout.page_size:
        rewind = context if abilities.rewind == ANY_DISTANCE else abilities.rewind
        history = History(rewind, abilities.steady_length, abilities.switches_once)
        memory = SingleMemory(model, history, abilities.overwritten, abilities.chunk)
    else:
        table = PageTable(pages, layout.page_size)
        memory = StateMemory(table, states) if layout.state_bytes else PagedMemory(table)
    return Engine(Runner(model, context, parallel), memory)


def _state_count(parallel: int) -> int:
    """A slot for padding, one for each sequence, and some for snapshots."""
    return 1 + parallel + max(_FEWEST_SNAPSHOTS, parallel // 2)


def _page_count(layout: Layout, context: int, parallel: int, cache_tokens: int | None, room: int) -> int:
    one = -(-context // layout.page_size)
    if cache_tokens is None:
        return max(one, min(one * parallel, room // max(layout.page_bytes, 1)))
    if cache_tokens < context:
        raise VkcoreError(
            f"A cache of {cache_tokens} tokens cannot hold one context of {context}. Enlarge it, or lower that."
        )
    return -(-cache_tokens // layout.page_size)
