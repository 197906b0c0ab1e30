"""The kit that plugins' tests use. It needs torch, and a Vulkan driver for all but compiling."""

from vkcore.testing.comparison import assert_matches_eager, assert_same, module_of
from vkcore.testing.isolation import isolated_registry

__all__ = ["assert_matches_eager", "assert_same", "isolated_registry", "module_of"]
