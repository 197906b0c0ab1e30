"""Which matrices the kernels take."""

from collections.abc import Sequence

from vkcore.plugin import Dim, Node, Tensor, tuning

Shape = tuple[int, ...]


def fits(shape: Sequence[int | Dim], most: int = tuning.LARGEST_HELD_MATRIX) -> bool:
    return len(shape) >= 2 and all(isinstance(size, int) and size <= most for size in shape[-2:])


def refuse_large(node: Node, most: int = tuning.LARGEST_HELD_MATRIX) -> str | None:
    """Why the op must stay in PyTorch, going by the matrices in its first argument."""
    return None if fits(node.source.shape, most) else f"its matrices must have fixed sizes of at most {most}"


def split(a: Tensor, is_square: bool = False, most: int = tuning.LARGEST_HELD_MATRIX) -> tuple[Shape, int, int]:
    """The batch, rows and columns of `a`. Raises ValueError unless the kernels take such matrices."""
    if not fits(a.shape, most) or (is_square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"{list(a.shape)} is not a batch of {'square ' * is_square}matrices of sizes up to {most}")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def transposed(x: Tensor, is_wanted: bool = True) -> Tensor:
    return x.permute([*range(x.rank - 2), -1, -2]) if is_wanted else x
