"""How a packed matrix lies in memory. docs/packed-weights.md describes the layout, which saved files depend on."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import NamedTuple

from vkcore.program.dtypes import FLOATS, ITEMSIZE

BLOCK = 32  # Kernels read this many weights of a row at once, so a row is a whole number of blocks.
BITS = (4, 5, 6, 8)
_ROW_ALIGNMENT = 16


class WeightFormat(NamedTuple):
    """A weight is `scale * level + offset`. Its level is `code - zero`, or `table[code]` if there is a table.

    Each `group_size` neighbours in a row share a float scale, and a float offset if there are offsets. If
    `factor_size` is not 0, each that many weights of a group also have an int8 factor for the scale and for the offset.
    """

    bits: int
    group_size: int
    zero: int = 0
    scale_dtype: str = "float16"
    has_offsets: bool = False
    factor_size: int = 0

    def __str__(self) -> str:
        return json.dumps(self._asdict())

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> WeightFormat:
        """The format that `str` gave as `text`. Raises ValueError if it is none."""
        try:
            return WeightFormat(**json.loads(text)).checked()
        except (TypeError, RecursionError) as error:
            raise ValueError(f"{text!r:.80} is not a weight format") from error

    def checked(self) -> WeightFormat:
        if list(map(type, self)) != [int, int, int, str, bool, int]:
            raise ValueError(f"{self!r} has a field of the wrong type")
        if self.bits not in BITS:
            raise ValueError(f"codes have 4, 5, 6 or 8 bits, not {self.bits}")
        if not 0 <= self.zero < 1 << self.bits:
            raise ValueError(f"the zero point {self.zero} is not a code of {self.bits} bits")
        if self.scale_dtype not in FLOATS:
            raise ValueError(f"scales are float32, float16 or bfloat16, not {self.scale_dtype}")
        for size in (self.group_size, self.factor_size or self.group_size):
            if size <= 0 or (size % BLOCK and size != BLOCK // 2) or self.group_size % size:
                raise ValueError(f"weights share a scale in runs of 16 or of a multiple of 32, not of {size}")
        return self

    def code_bytes(self, depth: int) -> int:
        """The length of a row of codes, for a matrix with `depth` columns."""
        return _rounded_up(depth * self.bits // 8, _ROW_ALIGNMENT)

    def group_bytes(self, depth: int) -> int:
        """The length of the float scales and offsets that begin a row of scales. The factors follow them."""
        length = depth // self.group_size * ITEMSIZE[self.scale_dtype] * (1 + self.has_offsets)
        return _rounded_up(length, 4) if self.factor_size else length

    def scale_bytes(self, depth: int) -> int:
        factors = depth // self.factor_size * (1 + self.has_offsets) if self.factor_size else 0
        return self.group_bytes(depth) + _rounded_up(factors, 4)

    def depth_of(self, codes: tuple[int, ...], scales: tuple[int, ...], table: tuple[int, ...] | None) -> int:
        """The number of columns, from the shapes of the arrays. Raises ValueError if they do not fit together."""
        depth = codes[1] * 8 // self.bits // BLOCK * BLOCK if len(codes) == 2 and codes[0] else 0
        if (
            not depth
            or depth % self.group_size
            or (codes[1], tuple(scales)) != (self.code_bytes(depth), (codes[0], self.scale_bytes(depth)))
        ):
            raise ValueError("the packed codes and their scales do not fit together")
        if table is not None and (tuple(table) != (1 << self.bits,) or self.zero):
            raise ValueError(f"a table has a level for each of the {1 << self.bits} codes, and no zero point")
        return depth


def _rounded_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
