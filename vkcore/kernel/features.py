"""What a device offers to kernels."""

from dataclasses import dataclass, field

from vkcore.kernel.tuning import Tuning


@dataclass(frozen=True)
class Features:
    """What differs between devices.

    Every device offers 256 threads and 32 KiB of shared memory for a workgroup, and subgroup arithmetic and shuffles.
    """

    subgroup_size: int  # From 4 to 64.
    shared_bytes: int
    max_workgroup: int
    compute_units: int  # This is a guess if the driver does not report it.
    matrix_size: int  # The side of its square float16 cooperative matrices: 16, 8, or 0 if it has none.
    integer_dot: bool  # True if it has dot products of packed int8.
    tuning: Tuning = field(default_factory=Tuning, repr=False, hash=False)
    known_layout: bool = False  # True if its matrices lie in the lanes as `known_place` in matrix_units.glsl says.
    oblong_matrix: tuple[int, int, int] | None = None  # The rows, columns and depth of matrices that are not square.

    @property
    def tile_matrix(self) -> tuple[int, int, int] | None:
        """The rows, columns and depth of the matrices that tiles_matrix.glsl would use, or None if it cannot run."""
        side = self.matrix_size
        return (side, side, side) if side else self.oblong_matrix

    @property
    def fills_matrices(self) -> bool:
        """Whether lanes.glsl works, in which each lane gives its own eight elements of a matrix."""
        return self.known_layout or self.matrix_size == self.subgroup_size == 8

    @property
    def takes_direct_tiles(self) -> bool:
        """Whether to multiply by packed weights with tiles_direct.glsl, which is slow if the layout is unknown."""
        return self.known_layout or (self.fills_matrices and self.tuning.always_direct)
