"""The product of up to two matrices of rows with a packed weight, which is unpacked straight into the matrix units."""

from typing import NamedTuple

from vkcore.plugin import Call, Features, Part, Shader

FEW_ROWS = Shader(__file__, "few_rows")
_OTHER_SHARED_BYTES = 512  # for reduce.glsl


class FewRowsShape(NamedTuple):
    across: int  # How many matrices of columns a subgroup computes.
    members: int  # How many subgroups form a team, which shares the depth of those columns.
    teams: int = 1  # How many teams a workgroup has. If there are several, they share x through shared memory.
    splits: int = 1  # How many workgroups share the depth.


def _staged_shape(features: Features, doublings: int, cols: int, blocks: int) -> FewRowsShape | None:
    """The shape that shares x between teams, or None if the matrix is too small for that or the device lacks room."""
    tuned, size = features.tuning.few_rows, features.matrix_size
    tiles, steps = -(-cols // (tuned.teams * 2 * size)), -(-blocks // (tuned.members * size // 4))
    splits = max(min(tuned.resident_groups[doublings] * features.compute_units // tiles, tuned.most_splits), 1)
    each, subgroups = -(-steps // splits), tuned.teams * tuned.members
    stages = 128 * tuned.members * (features.subgroup_size + 2) << doublings
    shared_bytes = max(stages, subgroups * size**2 * 8) + subgroups * size**2 * 2 + _OTHER_SHARED_BYTES
    fits = shared_bytes <= features.shared_bytes and subgroups * features.subgroup_size <= features.max_workgroup
    shape = FewRowsShape(2, tuned.members, tuned.teams, -(-steps // each))
    return shape if fits and each >= tuned.fewest_steps[doublings] else None


def _plain_shape(features: Features, doublings: int, cols: int, blocks: int) -> FewRowsShape:
    tuned, size = features.tuning.few_rows, features.matrix_size
    is_wide = cols >= 2 * size * tuned.wide_groups_per_unit[doublings] * features.compute_units
    across = 2 if is_wide else 1
    groups = -(-cols // (across * size))
    wanted = max(tuned.subgroups_per_unit[doublings] * features.compute_units // groups, tuned.fewest_subgroups)
    room = (features.shared_bytes - _OTHER_SHARED_BYTES) // (size**2 * (4 * across + 2))
    most = min(room, features.max_workgroup // features.subgroup_size, tuned.most_subgroups, -(-blocks // (size // 4)))
    return FewRowsShape(across, 1 << min(wanted, most).bit_length() - 1)


def multiply_few_rows(call: Call, rows: int, cols: int, blocks: int, parts: list[Part]) -> None:
    features, size = call.features, call.features.matrix_size
    doublings = (-(-2 * rows // size) - 1).bit_length()  # of half a matrix, until it holds the rows
    shape = _staged_shape(features, doublings, cols, blocks) or _plain_shape(features, doublings, cols, blocks)
    across, members, teams, splits = shape
    width = teams * across * size
    tiles = -(-cols // width)
    call.dispatch(
        FEW_ROWS,
        groups=tiles * splits,
        workgroup=teams * members * features.subgroup_size,
        writes={
            "partials": call.empty([tiles * splits, rows, width], "float32") if splits > 1 else None,
            "counters": call.counters(tiles) if splits > 1 else None,
        },
        params={"rows": rows, "cols": cols},
        constants={
            "MATRIX": size,
            "BANDS": 1 << doublings,
            "ACROSS": across,
            "TEAMS": teams,
            "SPLITS": splits,
            "KNOWN_LAYOUT": features.known_layout,
        },
        parts=parts,
    )
