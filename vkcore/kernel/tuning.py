"""Every number that was chosen to suit a device, with the reason for it.

A kernel reads the fields of `Tuning` through `call.features.tuning`, so each device can be given its own. The
defaults were measured on NVIDIA's H100 and H200. AMD's and Intel's numbers, at the end, were not timed: they keep the
kernels within the registers, as those vendors' compilers count them.
The groups are kinds of work, and any plugin's kernel that does such work may use them.

The constants before the classes cannot differ between devices, because they are needed before a device is known or
are built into a shader.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple


class TileShape(NamedTuple):
    """The part of a matrix product that one workgroup computes, and the grid of subgroups that share it."""

    rows: int
    cols: int
    depth: int
    subgroup_rows: int
    subgroup_cols: int


class AttentionShape(NamedTuple):
    """How a workgroup computes attention on matrix units. More strips load less, and need more registers."""

    widest_head: int
    subgroups: int
    strips: int  # Each subgroup takes this many matrices of queries.
    keys: int  # It takes this many keys at a time.
    v_parts: int = 1  # This many workgroups share the columns of the result. Each computes all the scores.
    groups_per_unit: float = 0.9  # It pays only if each compute unit gets this many workgroups.


# The subgroup size that the defaults were tuned for.
PREFERRED_SUBGROUP = 32
# Guesses at the number of compute units, for drivers that do not report it.
DISCRETE_COMPUTE_UNITS, OTHER_COMPUTE_UNITS = 32, 8

# Lavapipe 22 silently ends a subgroup's loops after 65,535 iterations in all. Each limit below keeps one kind of
# kernel under that. Longer work is split, sent to another kernel, or checked while it runs.
LONGEST_LOOP = 60_000  # The iterations of a kernel that has only one loop.
LONGEST_TILE_DEPTH = 8192  # The depth that one workgroup sums in a tiled product without matrix units.
LONGEST_DOT_PRODUCT = 1 << 15  # The depth that one thread or subgroup sums in a product without tiles.
LONGEST_PACKED_DOT_PRODUCT = 1 << 17  # The same for packed weights, of which one load brings many.
# Attention checks whether its loops were ended if one head's keys have more elements than this in all.
LONGEST_UNCHECKED_HEAD = 1 << 17
LONGEST_UNCHECKED_ROW = 1 << 22  # A norm of a longer row than this checks whether its loops were ended.

LONGEST_HELD_ROW = 8192  # A norm that must keep its row in a workgroup's registers takes no longer row than this.

# The tile and the workgroup that tiles.glsl is written for: each thread keeps 4 x 4 sums in registers.
PLAIN_TILE, PLAIN_TILE_WORKGROUP = TileShape(64, 64, 16, 0, 0), 256
# A search through a long vector gives this many elements to a workgroup: one load of four for each of 256 threads.
SEARCH_SLICE = 1024
# A pass of an FFT holds this many complex numbers in shared memory, three times over: 24 KiB of the 32 that all
# devices have. A prime factor p costs p products a number, so a length with a larger one than this is padded instead.
FFT_POINTS, FFT_LARGEST_RADIX = 1024, 61
# One workgroup takes all the steps of a recurrent layer that has at most this many weights, which is about what a
# compute unit can cache. A larger layer takes a dispatch a step, and a workgroup this many gates. Not measured.
RNN_LOOPED_WEIGHTS, RNN_STEP_ROWS = 1 << 16, 32
# One workgroup factors a matrix in shared memory: 16 KiB at the first of these sizes. Jacobi's method, for singular
# values, makes many passes, and at the second size its loops come near lavapipe 22's limit.
LARGEST_HELD_MATRIX, LARGEST_JACOBI_MATRIX = 64, 32
# A search through many vectors gives each workgroup a larger share, so that a compute unit gets about this many. The
# share grows by at most the second number, since some of the vectors may be left out.
SEARCH_GROUPS_PER_UNIT, LONGEST_SEARCH_SHARE = 8, 8

# A grouped convolution uses tiles unless its groups have fewer outputs than this, which would leave a tile mostly
# empty, and each output is also a sum of at most this many terms. The choice fixes the layout of the weight.
FEWEST_TILED_GROUP_OUTPUTS, LONGEST_UNTILED_SUM = 16, 4096


@dataclass(frozen=True)
class TileCosts:
    """A model of the time that a product takes on matrix units, fitted in microseconds.

    A step is one tile's depth, and a part is one matrix's. An area is a tile's size, in units of four matrices. A strip
    is as many lines as two matrices have, of an operand that passes through shared memory.
    """

    wave: float = 1.14  # Starting the workgroups that a compute unit runs together.
    wave_step: float = 0.26  # The wait for one step's loads, which those workgroups share.
    area: float = 0.087  # Storing an area's results.
    area_part: float = 0.007  # The arithmetic of one part for an area.
    strip_part: float = 0.0093  # Bringing one part of a strip to shared memory.
    split: float = 2.2  # Waiting for the other workgroups, if the depth is split between several.
    split_area: float = 0.33  # Writing an area's partial sums.
    split_area_share: float = 0.026  # Reading an area's partial sums back, for each share of the depth.


@dataclass(frozen=True)
class Tiles:
    """Tiled matrix products on matrix units. The shape and split of least estimated cost are used."""

    # Large tiles load less for each result. Small ones keep every compute unit busy on a small product. A compute unit
    # has no more shared memory than one workgroup may use, so only the shallow large tile runs beside another.
    shapes: tuple[TileShape, ...] = (
        TileShape(128, 192, 64, 2, 4),
        TileShape(128, 160, 64, 4, 2),
        TileShape(128, 128, 64, 2, 4),
        TileShape(128, 128, 32, 2, 2),
        TileShape(128, 64, 64, 4, 2),
        TileShape(64, 64, 64, 2, 2),
        TileShape(32, 64, 64, 2, 2),
    )
    # How many workgroups may share the depth of one tile, for products with few tiles.
    splits: tuple[int, ...] = (1, 2, 3, 4, 6, 8)
    costs: TileCosts = TileCosts()
    resident_sums: int = 32_768  # The registers of a compute unit hold the tiles of this many results at once.
    stages_columns: bool = True  # False for a kernel in which only the first operand passes through shared memory.


# For packed weights that each lane unpacks in its own registers. Tall parts unpack least for each result.
DIRECT_TILES = Tiles(
    shapes=(
        TileShape(128, 256, 128, 1, 8),
        TileShape(64, 192, 128, 1, 4),
        TileShape(64, 128, 128, 1, 4),
        TileShape(32, 128, 128, 1, 4),
        TileShape(32, 64, 128, 1, 4),
    ),
    splits=(1, 2, 3, 4, 6),
    costs=TileCosts(1.76, 0.37, 0.039, 0.0085, 0.01, 3.4, 0.2, 0.02),
    stages_columns=False,
)


@dataclass(frozen=True)
class Matvec:
    """Products of a few rows with a float matrix. Their speed is that of reading the matrix."""

    # More rows than this use tiles. A lane finishes each row, so it cannot exceed 4, the smallest subgroup.
    most_rows: int = 4
    workgroup: int = 128  # Subgroups work alone here, so a small workgroup spreads them evenly.
    loads_in_flight: int = 4  # A lane issues this many loads for each row of the matrix before it waits for one.
    # A matrix with few and long rows, such as a router, would leave most of the device idle. With at most this many
    # pairs of rows for each compute unit, a whole workgroup shares each pair.
    narrow_pairs_per_unit: int = 2
    least_narrow_depth: int = 1024
    narrow_workgroup: int = 512
    narrow_loads_in_flight: int = 1


@dataclass(frozen=True)
class PackedMatvec:
    """Products of a few rows with a matrix of quantized weights. A block is the weights that one load brings."""

    most_rows: int = 4  # Each row reads the weights again, so for more rows than this tiles are faster.
    # Each workgroup copies the input to shared memory, so the largest that leaves no compute unit idle is used.
    workgroups: tuple[int, ...] = (1024, 512, 256)
    occupancy: float = 0.9  # The device counts as full when this fraction of its compute units has work.
    resident_threads: int = 1024  # How many of these threads a compute unit runs at once.
    # The registers of a compute unit, the most that a thread should use, and those that it needs apart from weights.
    registers: int = 65536
    thread_registers: int = 128
    other_registers: int = 34
    other_float_registers: int = 50  # The same without integer dot products.
    factor_registers: int = 3  # What a block needs beyond its codes and one scale, if it has offsets or factors.
    lanes: int = 32  # At most this many lanes share a row of the matrix.
    fewest_lanes: int = 8  # With fewer, a load would use only a part of each cache line.
    # A matrix that fits the registers is loaded all at once. These are the blocks of a row that a lane
    # takes by choice, and at most.
    lane_blocks: int = 5
    most_lane_blocks: int = 7
    # With this many rows of the matrix for each compute unit, fewer lanes for each row still fill the device. They are
    # then few enough that this fraction of their loads is of use.
    wide_rows_per_unit: int = 128
    busy_lanes: float = 0.75
    unroll: int = 2  # How many loads a lane has in flight for each row, to hide the wait for memory.
    long_lane_blocks: int = 12
    long_unroll: int = 3  # The same if a lane has `long_lane_blocks` blocks of a row or more, or exactly this many.
    crowded_unroll: int = 1  # The same for pairs of rows in the largest workgroup, which has no registers to spare.
    most_unrolled_bits: int = 6  # Wider codes need so many registers that they count as crowded there too.
    # A workgroup takes at most this many batches of rows for one copy of the input. It also bounds the loops.
    most_turns: int = 64
    most_branch_items: int = 16  # A thread holds at most this many elements of an input that is normalized twice.
    input_loads_in_flight: int = 4  # While copying the input, a thread issues this many loads before it waits.


@dataclass(frozen=True)
class FewRows:
    """Products of a few rows with a packed matrix on matrix units, in which each weight is read once."""

    fewest_rows: int = 3  # For fewer, the mat-vec is faster although it reads the weights for each row.
    most_matrices: int = 2  # More matrices of rows than this need too many registers, and use tiles.
    # The next two have an entry for half a matrix of rows, for one and for two. A workgroup computes two matrices of
    # columns, which loads the input half as often, if each compute unit then still gets this many workgroups.
    wide_groups_per_unit: tuple[float, ...] = (4, 4, 0.9)
    # A workgroup's subgroups share the depth. There are enough to give each compute unit about this many in all.
    subgroups_per_unit: tuple[int, ...] = (32, 24, 12)
    fewest_subgroups: int = 4
    most_subgroups: int = 16
    # On a large matrix, teams of subgroups take different columns and share the input through shared memory.
    teams: int = 4
    members: int = 2
    # Workgroups then split the depth until each compute unit has as many as it can hold. Like the two tuples
    # above, those below have an entry for each count of rows.
    resident_groups: tuple[int, ...] = (2, 2, 1)
    most_splits: int = 8
    fewest_steps: tuple[int, ...] = (8, 6, 4)  # It pays only if each workgroup is left with this many steps of depth.


@dataclass(frozen=True)
class Grouped:
    """Products in which each row chooses one of many matrices."""

    # With at most this many rows for each matrix, each row reads its matrix itself. More are sorted into tiles.
    most_ungrouped_pairs: float = 1
    most_ungrouped_plain_pairs: float = 2  # The same if the tiles cannot use matrix units. This one is an estimate.
    most_sorting_workgroup: int = 1024  # Each workgroup of the sort reads every row's choice, so many threads help.
    fewest_lanes: int = 8  # Without tiles, at least this many lanes share a result, so that their loads merge.
    workgroups: tuple[int, ...] = (512, 256)  # The one that fills the compute units most evenly is used.
    bits_in_flight: int = 16  # A lane loads as many blocks at once as have this many bits for each weight in all.
    # The first tile is used whose rows are this many times the mean for a matrix, so that few need a second tile.
    tile_margin: float = 1.5
    shapes: tuple[TileShape, ...] = (TileShape(32, 64, 64, 2, 2), TileShape(64, 64, 64, 2, 2))  # These are estimates.
    direct_shapes: tuple[TileShape, ...] = (
        TileShape(16, 128, 128, 1, 4),
        TileShape(32, 128, 128, 1, 4),
        TileShape(48, 256, 128, 1, 8),
        TileShape(64, 128, 128, 1, 4),
    )


@dataclass(frozen=True)
class Attention:
    """Attention, both for one query, as in decoding, and for many."""

    # For one query, the keys are split between workgroups, since the heads alone do not fill the device.
    most_splits: int = 16  # Beyond this, adding the partial results costs more than it saves.
    groups_per_unit: int = 2  # Splitting stops once each compute unit has this many workgroups.
    crowded_groups_per_unit: int = 1  # The same for workgroups of `most_shared_heads`, which need more registers.
    # Heads with the same keys can share a workgroup and its loads, if each compute unit keeps this many workgroups.
    sharing_groups_per_unit: float = 1.5
    most_shared_heads: int = 4  # It cannot exceed 4, because the heads' scores are the components of a vec4.
    # A workgroup loads this many batches of 64 keys at once, to hide the wait for memory. It loads one if a key has
    # more bytes than below, or if the heads alone fill the device and so need registers for several workgroups.
    passes: int = 2
    passes_key_bytes: int = 512
    # A wider head than this needs more registers and shared memory. It gets one pass and short tiles.
    wide_head: int = 128
    # For many queries on matrix units of known layout. Of the shapes for the narrowest heads that will do, the first is
    # used that has enough workgroups and passes the three tests below. Failing that the last is used.
    matrix_shapes: tuple[AttentionShape, ...] = (
        AttentionShape(48, 4, 2, 64, groups_per_unit=3.5),
        AttentionShape(48, 8, 1, 64),
        AttentionShape(48, 4, 1, 32),
        AttentionShape(80, 4, 2, 32, groups_per_unit=3.5),
        AttentionShape(80, 8, 1, 64),
        AttentionShape(80, 4, 1, 32),
        AttentionShape(128, 8, 1, 64),
        AttentionShape(128, 4, 1, 32),
        AttentionShape(256, 8, 1, 32),
        AttentionShape(256, 4, 1, 32, v_parts=2),
        AttentionShape(512, 8, 1, 16, v_parts=4),
    )
    most_padding: float = 1.25  # It pads the queries to at most this many times their number.
    least_busy: float = 0.75  # The average compute unit gets at least this share of the busiest one's workgroups.
    fewest_keys: int = 256  # With fewer, starting and finishing take most of the time, and small workgroups hide that.
    # The same for an unknown layout, which needs more registers.
    portable_shapes: tuple[AttentionShape, ...] = (
        AttentionShape(128, 4, 1, 32),
        AttentionShape(256, 8, 1, 16, v_parts=2),
        AttentionShape(256, 4, 1, 16, v_parts=2),
    )
    # The same for 8 x 8 matrices. Larger shapes take minutes to compile.
    small_matrix_shapes: tuple[AttentionShape, ...] = (
        AttentionShape(16, 2, 2, 16),
        AttentionShape(32, 4, 1, 16),
        AttentionShape(64, 4, 1, 8),
        AttentionShape(256, 4, 1, 8, v_parts=4),
    )
    # For many queries without matrix units. Some lanes share a query, and each holds a part of its result.
    workgroup: int = 128
    own_queries: int = 4  # A thread takes at most this many queries, so each key that it loads serves them all.
    own_sums: int = 16  # It holds at most this many fours of results. A wider head gets more lanes, then fewer queries.
    fewest_lanes: int = 8
    most_lanes: int = 32
    sliced_quads: int = 8  # This many fours of each query and key are in shared memory at a time.
    staged_quads: int = 512  # This many fours of the values are in shared memory at a time.
    # Rescaling the sums on matrix units is slow, so it is put off until the largest score has grown by this much.
    # Weights then reach e to this power, which must fit in float16.
    rescale_margin: float = 8.0
    written_quads: int = 2  # While writing a cache, a thread takes this many groups of four elements of a head.
    mask_loads_in_flight: int = 8  # While scanning a mask, a thread issues this many loads before it waits.


@dataclass(frozen=True)
class Rows:
    """Reductions, norms, scans, sorts and scatters, in which several threads share a row."""

    most_lanes: int = 256  # The most threads for one row. Every device allows a workgroup of this size.
    least_workgroup: int = 64  # A smaller workgroup would leave part of a subgroup idle on some devices.
    items: int = 4  # A row gets one thread for each this many elements, up to `most_lanes`.
    # A thread of a reduction reads at most this many elements in a round, which bounds loops and rounding errors.
    most_reduced_items: int = 64
    # When reducing across rows, this many neighbouring threads take neighbouring rows, so that their loads merge.
    neighbouring_rows: int = 32
    most_held_items: int = 32  # A norm keeps its row in registers if each thread then holds at most this many.
    short_row_workgroup: int = 128  # The workgroup of a norm whose rows are so short that each has one subgroup.
    most_held_quads: int = 12  # One subgroup takes a layer norm's row if each lane then holds this many fours at most.
    # For a group norm's moments, a workgroup reads this many fours of channels from each pixel of a slab.
    channel_quads: int = 16
    channel_loads_in_flight: int = 8  # Each of its threads issues this many loads before it waits.
    slabs_per_unit: int = 12  # Slabs grow once each compute unit has this many workgroups.
    # A sort merges this many runs at once. Each costs a binary search, and in the first round runs are one element.
    first_merge_ways: int = 64
    merge_ways: int = 8
    most_scattered_items: int = 1024  # A thread combines at most this many values for one index in a round.
    shared_window: int = 512  # A pooling window of more elements than this is shared by a workgroup.
    window_loads_in_flight: int = 4  # Each thread of that workgroup issues this many loads before it waits.
    norm_items: int = 8  # An RMS norm gets one thread for each this many elements of a row, up to `most_lanes`.

    def norm_workgroup(self, width: int, subgroup_size: int) -> int:
        wanted = 1 << (max(width - 1, 0) // self.norm_items).bit_length()
        return max(min(wanted, self.most_lanes), self.least_workgroup, subgroup_size)


@dataclass(frozen=True)
class Recurrence:
    """Kernels that carry a state from token to token."""

    workgroup: int = 128
    # This many lanes share a channel's state. More lanes give more subgroups, and more shuffles for each token.
    selective_lanes: int = 16
    delta_lanes: int = 8
    # One step is bound by moving the state, and the delta rule's loads merge only across channels.
    delta_step_lanes: int = 4
    most_held_quads: int = 8  # There are more lanes if each would otherwise hold more fours of elements than this.
    fewest_blocked_rows: int = 28  # From this many rows on, the delta rule takes blocks of tokens, in two dispatches.
    terms_workgroup: int = 128  # The first of those has a workgroup of this size for each block.
    convolved_rows: int = 8  # In a causal convolution of a prompt, a thread takes this many rows of one channel.


@dataclass(frozen=True)
class Pieces:
    """How much work one submission may hold. A slow GPU should need about a tenth of a watchdog's 2 s for it."""

    gflop_per_unit: float = 2
    most_gflop: float = 200
    matrix_speedup: float = 8  # Arithmetic on matrix units counts this many times less.
    thread_flops: int = 256  # The least that a thread counts for, which stands for its loads and stores too.


@dataclass(frozen=True)
class Tuning:
    """The numbers that may differ between devices."""

    subgroup: int = PREFERRED_SUBGROUP  # The size to ask for, where a driver offers several.
    # If True, a kernel with no subgroup operation asks for no size, and gets the largest at which it does not spill.
    compiler_chooses_subgroup: bool = False
    pieces: Pieces = Pieces()
    tiles: Tiles = Tiles()
    direct_tiles: Tiles = DIRECT_TILES
    always_direct: bool = False  # Use those even where the matrices' layout is unknown, which makes them slow.
    matvec: Matvec = Matvec()
    packed_matvec: PackedMatvec = PackedMatvec()
    few_rows: FewRows = FewRows()
    grouped: Grouped = Grouped()
    attention: Attention = Attention()
    rows: Rows = Rows()
    recurrence: Recurrence = Recurrence()


# A software driver takes many seconds to compile a large tile, and gains little from it.
SOFTWARE = Tuning(
    pieces=Pieces(gflop_per_unit=0.25, matrix_speedup=1),
    grouped=Grouped(shapes=Grouped().shapes[:1], direct_shapes=Grouped().direct_shapes[:1], most_sorting_workgroup=256),
    tiles=Tiles(shapes=Tiles().shapes[-2:]),
)

# On GCN, a workgroup of 1,024 leaves each thread only 64 registers.
AMD = Tuning(packed_matvec=PackedMatvec(workgroups=(512, 256), resident_threads=512))

# A subgroup has 128 vector registers whatever its size, so only in the smallest does each lane get 128 of its own.
# Tiles are halved for matrices of 8 rows, and a subgroup then holds 8 x 16 sums.
_INTEL_TILES = (TileShape(128, 128, 64, 8, 4), TileShape(64, 128, 64, 4, 4), TileShape(32, 64, 64, 2, 2))
INTEL = Tuning(
    subgroup=8,
    compiler_chooses_subgroup=True,
    tiles=Tiles(shapes=_INTEL_TILES),
    grouped=Grouped(bits_in_flight=4, shapes=(TileShape(32, 64, 64, 2, 4), TileShape(64, 128, 64, 4, 4))),
    attention=Attention(own_queries=2, own_sums=8, passes=1, most_shared_heads=1),
)
# Its registers are twice as wide, so a subgroup of 16 holds 16 x 16 sums.
INTEL_XE2 = replace(
    INTEL,
    subgroup=16,
    tiles=Tiles(shapes=(TileShape(128, 128, 64, 4, 4), TileShape(64, 128, 64, 2, 4), TileShape(32, 64, 64, 2, 2))),
    grouped=Grouped(bits_in_flight=4),
    attention=replace(INTEL.attention, most_shared_heads=2),
)
