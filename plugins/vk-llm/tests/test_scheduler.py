"""The scheduler and its memories, driven by a model whose next token is a checksum of all that it can read."""

import random
import zlib
from collections import deque

import pytest
from vk_llm.chunks import usual_lengths
from vk_llm.engine.memory import PagedMemory, StateMemory
from vk_llm.engine.pages import SCRATCH, PageTable
from vk_llm.engine.scheduler import Scheduler
from vk_llm.engine.sequence import Sequence

PAGE = 4


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def reply_to(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


class Machine:
    """Like the engine, it learns of a step's tokens only after it has queued the next."""

    def __init__(self, pages, slots, has_state=False, pads=True, chunk=16):
        self.table, self.has_state = PageTable(pages + 1, PAGE), has_state
        memory = StateMemory(self.table, slots + 3) if has_state else PagedMemory(self.table)
        self.lengths, self.pads = usual_lengths(chunk), pads
        self.scheduler = Scheduler(memory, slots, self.lengths, pads)
        self.cache, self.states, self.sampled = {}, {}, {}
        self.live, self.queued, self.steps = set(), deque(), []

    def add(self, prompt, count):
        sequence = Sequence(list(prompt), len(prompt) + count)
        self.scheduler.add(sequence)
        self.live.add(sequence)
        return sequence

    def cancel(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self):
        if chunks := self.scheduler.schedule():
            self.queued.append([(chunk, self.compute(*chunk)) for chunk in chunks])
            self.steps.append(chunks)
            self.scheduler.advance(chunks)
        assert self.queued or not self.live, "the scheduler is stuck"
        if len(self.queued) > bool(chunks):
            for (sequence, _, _, samples), token in self.queued.popleft():
                sequence.awaited -= samples
                if samples and sequence in self.live:
                    sequence.tokens.append(token)
                    if len(sequence.tokens) == sequence.limit:
                        self.cancel(sequence)

    def compute(self, sequence, start, end, samples):
        assert 0 < end - start <= self.lengths[-1] and (self.pads or end - start in self.lengths)
        assert SCRATCH not in sequence.pages
        new = sequence.tokens[start:end] or [self.sampled[sequence.slot]]
        for position, token in enumerate(new, start):
            self.cache[sequence.pages[position // PAGE], position % PAGE] = token
        seen = [self.cache[sequence.pages[position // PAGE], position % PAGE] for position in range(end)]
        if self.has_state:
            self.states[sequence.target] = (self.states[sequence.source] if start else []) + new
            assert self.states[sequence.target] == seen
        if samples:
            self.sampled[sequence.slot] = next_token(seen)
        return next_token(seen)

    def finish(self):
        while self.live or self.queued:
            self.step()
        assert self.table.free == self.table.capacity

    def computed(self):
        return sum(chunk.end - chunk.start for chunks in self.steps for chunk in chunks)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(("pages", "slots", "pads"), [(25, 1, True), (25, 6, False), (40, 8, True), (400, 8, True)])
def test_random_arrivals_and_cancellations_change_no_reply_and_lose_no_page(pages, slots, pads, has_state):
    rng, machine, asked = random.Random(pages + slots), Machine(pages, slots, has_state, pads), []
    for _ in range(3000):
        if rng.random() < 0.05:
            earlier = rng.choice(asked)[0].tokens if asked else []
            prompt = (earlier[: rng.randrange(99)] + rng.choices(range(3), k=rng.randint(1, 30)))[:60]
            count = rng.randint(1, pages * PAGE + 1 - len(prompt) if pages < 30 else 40)
            asked.append((machine.add(prompt, count), prompt))
        if rng.random() < 0.02 and (live := [sequence for sequence, _ in asked if sequence in machine.live]):
            machine.cancel(rng.choice(live))
        machine.step()
    machine.finish()
    for sequence, prompt in asked:
        assert sequence.tokens == reply_to(prompt, len(sequence.tokens) - len(prompt))
    assert sum(len(sequence.tokens) == sequence.limit for sequence, _ in asked) > len(asked) / 2
    assert any(sequence.cached for sequence, _ in asked)
    assert (machine.scheduler.preemptions > 0) == (slots > 1 and pages < 100)


@pytest.mark.parametrize(("has_state", "times"), [(False, 1), (True, 2)])
def test_prompts_that_arrive_together_share_their_beginning(has_state, times):
    machine, shared = Machine(400, 8, has_state), [0, 1, 2, 2] * 20
    for index in range(8):
        machine.add([*shared, index + 3, *[1] * 39], 1)
    machine.finish()
    assert machine.computed() == times * len(shared) + 8 * 40


@pytest.mark.parametrize("has_state", [False, True])
def test_a_chat_reuses_its_earlier_turns(has_state):
    machine = Machine(100, 1, has_state)
    first = machine.add([1, 2] * 40, 10)
    machine.finish()
    second = machine.add([*first.tokens, 2, 2, 2], 1)
    machine.finish()
    assert second.cached == (64 if has_state else 88)


def test_a_long_prompt_takes_turns_with_those_that_decode():
    machine = Machine(400, 4)
    short, long = machine.add([1], 50), machine.add([2] * 160, 1)
    machine.finish()
    turns = [chunks[0].sequence for chunks in machine.steps[2:21]]
    assert turns == [long, short] * 9 + [long]


def test_the_least_recently_used_text_is_dropped_first_and_from_its_end():
    machine = Machine(12, 1)
    for token in (0, 1, 0, 2):
        machine.add([token] * (4 * PAGE + 1), 1)
        machine.finish()
    assert [len(machine.table.find([token] * 99)) for token in (0, 1, 2)] == [4, 3, 4]
