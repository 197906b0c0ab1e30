"""What a driver's own account of itself gets wrong, and which tuning suits it."""

from __future__ import annotations

from dataclasses import dataclass

from vkcore.kernel import tuning
from vkcore.runtime.vulkan.vk import lib

AMD, INTEL = 0x1002, 0x8086  # PCI vendor ids
_ARC_A = 0x56  # the high byte of those cards' PCI device ids
_MOLTEN_VK_1_3 = 10300  # MoltenVK's driverVersion is 10,000 times its major version and 100 times its minor one


@dataclass(frozen=True)
class Driver:
    id: int
    version: int
    vendor: int
    is_software: bool
    has_fast_dot: bool  # True if it says that dot products of packed int8 are accelerated
    has_fast_mixed_dot: bool  # The same for one signed and one unsigned operand
    device_id: int = 0
    smallest_subgroup: int = 0

    @property
    def tuning(self) -> tuning.Tuning:
        if self.is_software:
            return tuning.SOFTWARE
        intel = tuning.INTEL_XE2 if self.smallest_subgroup == 16 else tuning.INTEL
        return {AMD: tuning.AMD, INTEL: intel}.get(self.vendor, tuning.Tuning())

    @property
    def wants_integer_dot(self) -> bool:
        """An emulated dot product is slower than floats. A software driver keeps it, so that the kernels are tested."""
        return self.has_fast_dot or self.is_software

    def has_matrix_units(self, subgroup: int) -> bool:
        """Whether to believe a driver that offers cooperative matrices."""
        if self.is_software:  # Lavapipe 26 offers 8 x 8 matrices to subgroups of 16 too, and crashes compiling them.
            return subgroup == 8
        if self.id in (lib.VK_DRIVER_ID_AMD_PROPRIETARY, lib.VK_DRIVER_ID_AMD_OPEN_SOURCE):
            # These offer them on every card. RDNA 3 brought the units, and the mixed dot product with them.
            return self.has_fast_mixed_dot
        if self.vendor == INTEL:  # Mesa emulates them on every chip. Xe 2, whose subgroups start at 16, has the units.
            return subgroup == 16 or self.device_id >> 8 == _ARC_A
        return True

    @property
    def creates_pipelines_in_parallel(self) -> bool:
        """MoltenVK races if several threads create pipelines."""
        return bool(self.id != lib.VK_DRIVER_ID_MOLTENVK)

    @property
    def needed_upgrade(self) -> str:
        """Before 1.3.0, MoltenVK gives an array that a specialization constant sizes its default length."""
        is_old = self.id == lib.VK_DRIVER_ID_MOLTENVK and self.version < _MOLTEN_VK_1_3
        return "MoltenVK 1.3.0 or later" if is_old else ""
