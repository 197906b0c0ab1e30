"""The arguments of a program that `compile_decoder` made."""

import numpy as np

from vk_llm.sampling import Sampling

_ANY_TOKEN = np.zeros((1, 1), np.int64)


def step_inputs(
    tokens: np.ndarray | None,
    position: int,
    sampling: Sampling,
    rows: int | None = None,
    text_length: int | None = None,
) -> tuple[np.ndarray, ...]:
    """The arguments that put `tokens`, of shape [1, count], at `position`. None means the token last sampled.

    They are the tokens, whether to use the last sampled token instead, and a control vector. The control vector holds
    the sampling settings and then offsets: row i of the tokens goes to position i plus its offset.

    Without `rows`, all rows share one offset. With `rows`, each has its own, and the tokens are padded on the left to
    that many rows. A padding row repeats the first token at that token's position, so it computes the same values and
    stores them in the same place. The last row is still the last token.

    `text_length` is for a program that has a `steady_length` in its abilities, and becomes a fourth argument. It counts
    all tokens up to the end of the prompt that this chunk is part of.
    """
    given = _ANY_TOKEN if tokens is None else tokens
    settings = sampling.encode(position + given.size)
    if rows is None or rows == 1:
        offsets = np.int64(position).tobytes()
    else:
        row = np.arange(rows, dtype=np.int64)
        source = np.maximum(row - (rows - given.size), 0)
        given, offsets = given[:, source], (position + source - row).tobytes()
    inputs = given, np.array(tokens is None), np.frombuffer(settings + offsets, np.int64)
    return inputs if text_length is None else (*inputs, np.array(text_length, np.int64))
