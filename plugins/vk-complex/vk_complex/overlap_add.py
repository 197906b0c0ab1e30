"""The kernel of the last step of `istft`. torch_ops.py defines the op."""

from vkcore.plugin import Call, Shader, Tensor, tuning

OVERLAP_ADD = "vk_complex.overlap_add.default"
LEAST_WEIGHT = 1e-11  # PyTorch refuses a sample whose squared windows add up to less.
GAP = "istft cannot restore a sample at which all the windows are zero. Use a shorter hop or another window"
_SHADER = Shader(__file__, "overlap_add")


def resize(frames: Tensor, window: Tensor, hop: int, start: int, length: int) -> tuple[int, ...]:
    batch, count, size = frames.shape
    if window.shape != (size,) or not (count and 0 < hop <= size and 0 <= start <= size and length >= 0):
        raise ValueError(f"frames of {list(frames.shape)} with a hop of {hop} give no {length} samples from {start}")
    if min(size // hop, count) > tuning.LONGEST_LOOP:
        raise ValueError(f"more than {tuning.LONGEST_LOOP} frames overlap")
    return batch, length


def build(call: Call, frames: Tensor, window: Tensor, hop: int, start: int, length: int) -> None:
    y, (_, count, size) = call.output(), frames.shape
    steps = dict(zip(("row_step", "frame_step", "sample_step"), frames.strides, strict=True))
    call.dispatch(
        _SHADER,
        threads=y.numel,
        reads={"frames": frames, "window": call.dense(window)},
        writes={"y": y},
        params={"total": y.numel, "samples": length, "count": count, "size": size, "hop": hop, "start": start} | steps,
        constants={"LEAST_WEIGHT": LEAST_WEIGHT},
        fault=GAP,
    )
