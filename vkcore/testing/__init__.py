"""The kit that plugins' tests use. It needs torch, and a Vulkan driver to run programs."""

from vkcore.testing.checks import periodic, write_check
from vkcore.testing.comparison import assert_matches_eager, assert_matches_over, assert_same, module_of
from vkcore.testing.contract import assert_valid_plugin
from vkcore.testing.departure import Departure, first_departure
from vkcore.testing.firing import assert_does_not_fire, assert_fires
from vkcore.testing.isolation import isolated_registry
from vkcore.testing.resizing import assert_resizes

__all__ = [
    "Departure",
    "assert_does_not_fire",
    "assert_fires",
    "assert_matches_eager",
    "assert_matches_over",
    "assert_resizes",
    "assert_same",
    "assert_valid_plugin",
    "first_departure",
    "isolated_registry",
    "module_of",
    "periodic",
    "write_check",
]
