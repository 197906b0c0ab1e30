"""What a device offers to kernels."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Features:
    """Every device has 256 threads and 32 KiB of shared memory a workgroup, and subgroup arithmetic and shuffles."""

    subgroup_size: int  # 4 to 64
    shared_bytes: int
    max_workgroup: int
    compute_units: int  # an estimate, where the driver does not say
    matrix_size: int  # side of its float16 cooperative matrices: 16, 8, or 0 for none
    integer_dot: bool  # packed int8 dot products
