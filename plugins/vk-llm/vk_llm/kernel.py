"""The sampling ops on the GPU. Each is one dispatch, whatever the settings."""

from vk_llm.sampling import NOT_FINITE, SETTINGS_SIZE
from vk_llm.slot_sampling import RESULT_WORDS, SETTINGS_WORDS, mask_words, padded_width
from vkcore.plugin import Call, OpImpl, OpSchema, ResizeFn, Shader, Tensor, tuning

SAMPLE, SAMPLE_BATCH = "vk_llm.sample.default", "vk_llm.sample_batch.default"
_SHADER, _BATCH_SHADER = Shader(__file__, "sample"), Shader(__file__, "sample_batch")
_THREADS, _MAX_BLOCKS = 256, 1024  # as the batch's shader has them
_MAX_ROWS = 1 << 14  # each takes one of the runtime's counters
_MAX_LOGITS = 1 << 20  # with more, the shader would need longer loops and more shared memory than some drivers allow
_BUFFERS = {"tokens": "int64", "counts": "int16", "biases": "float32", "masks": "int32"}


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


def resize_sample_batch(logits: Tensor, settings: Tensor, *buffers: Tensor) -> list[tuple[int, ...]]:
    if logits.dtype not in ("float32", "float16", "bfloat16") or logits.rank != 2:
        raise ValueError("the logits must be a matrix of floats")
    rows, count = logits.shape
    if not (0 < rows <= _MAX_ROWS and 0 < count <= _MAX_LOGITS):
        raise ValueError(f"the logits must have 1 to {_MAX_ROWS} rows of 1 to {_MAX_LOGITS} elements")
    if (settings.dtype, settings.shape) != ("int64", (rows, SETTINGS_WORDS)):
        raise ValueError(f"the settings must be {SETTINGS_WORDS} int64 values for each row of the logits")
    slots, width = buffers[0].numel, padded_width(count)
    shapes = [(slots,), (slots, width), (slots, width), (slots, mask_words(count))]
    if [(x.dtype, x.shape) for x in buffers] != list(zip(_BUFFERS.values(), shapes, strict=True)):
        raise ValueError(f"the buffers must be those of a BatchSampler for {count} tokens")
    return [(rows, RESULT_WORDS), *shapes]


def build_sample_batch(call: Call, logits: Tensor, settings: Tensor, *buffers: Tensor) -> None:
    if tuple(call.dtypes) != ("int32", *_BUFFERS.values()):
        raise ValueError("the results must be int32, and the buffers must keep their dtypes")
    logits, settings = (x if x.is_aligned(1) else call.dense(x) for x in (logits, settings))
    tokens, counts, biases, masks = (call.updated(buffer, index) for index, buffer in enumerate(buffers, 1))
    (rows, count), features = logits.shape, call.features

    # The blocks do not depend on the number of rows, and so neither do the sums over them.
    smallest = 4 * max(features.subgroup_size, tuning.PREFERRED_SUBGROUP)
    block = smallest * -(-count // (smallest * _MAX_BLOCKS))
    blocks, subgroups = -(-count // block), _THREADS // features.subgroup_size
    room = tuning.SEARCH_GROUPS_PER_UNIT * features.compute_units
    subgroup_blocks = min(-(-rows * blocks // (subgroups * room)), tuning.LONGEST_SEARCH_SHARE)
    row_groups = -(-blocks // (subgroups * subgroup_blocks))
    call.dispatch(
        _BATCH_SHADER,
        groups=rows * row_groups,
        reads={"logits": logits, "settings": settings, "biases": biases, "masks": masks},
        writes={
            "results": call.output(),
            "tokens": tokens,
            "counts": counts,
            "leaders": call.empty((rows, row_groups, 4), "int32"),
            "summaries": call.empty((rows, 2, blocks, 4), "int32"),
            "counters": call.counters(rows),
        },
        params={
            "count": count,
            "slots": tokens.numel,
            "logits_stride": logits.strides[0],
            "settings_stride": settings.strides[0],
            "row_groups": row_groups,
            "subgroup_blocks": subgroup_blocks,
        },
        constants={"IS_ALIGNED": logits.is_aligned(4), "BLOCK_QUADS": block // 4},
    )


SCHEMAS = OpSchema(SAMPLE, ("logits", "settings")), OpSchema(SAMPLE_BATCH, ("logits", "settings", *_BUFFERS))
IMPLS = OpImpl(SAMPLE, build_sample), OpImpl(SAMPLE_BATCH, build_sample_batch)
RESIZES = ResizeFn(SAMPLE, resize_sample), ResizeFn(SAMPLE_BATCH, resize_sample_batch)
