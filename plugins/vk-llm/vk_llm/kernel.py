"""The sampling op on the GPU: one dispatch, whatever the settings."""

from vk_llm.sampling import NOT_FINITE, SETTINGS_SIZE
from vkcore.plugin import Call, OpImpl, OpSchema, ResizeFn, Shader, Tensor, tuning

SAMPLE = "vk_llm.sample.default"
_SHADER = Shader(__file__, "sample")
_MAX_LOGITS = 1 << 20  # with more, the shader would need longer loops and more shared memory than some drivers allow


def resize_sample(logits: Tensor, settings: Tensor) -> tuple[int, ...]:
    if logits.dtype != "float32" or logits.rank != 1 or not 0 < logits.shape[0] <= _MAX_LOGITS:
        raise ValueError(f"the logits must be a float32 vector of 1 to {_MAX_LOGITS} elements")
    if (settings.dtype, settings.shape) != ("int64", (SETTINGS_SIZE,)):
        raise ValueError(f"the settings must be {SETTINGS_SIZE} int64 values")
    return ()


def build_sample(call: Call, logits: Tensor, settings: Tensor) -> None:
    if call.dtypes[0] != "int64":
        raise ValueError("the token must be an int64")
    slices = -(-logits.numel // tuning.SEARCH_SLICE)
    call.dispatch(
        _SHADER,
        groups=slices,
        reads={"logits": call.dense(logits), "settings": call.dense(settings)},
        writes={"token": call.output(), "partials": call.empty((slices, 4), "int32"), "counters": call.counters(1)},
        params={"count": logits.numel},
        constants={"SLICES": slices},
        fault=NOT_FINITE,
    )


SCHEMA = OpSchema(SAMPLE, ("logits", "settings"))
IMPL = OpImpl(SAMPLE, build_sample)
RESIZE = ResizeFn(SAMPLE, resize_sample)
