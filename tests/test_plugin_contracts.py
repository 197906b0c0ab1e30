"""Every installed plugin keeps the contract. scripts/test-plugin runs this beside a plugin's own tests."""

import importlib_metadata
import pytest

from vkcore.testing import assert_valid_plugin

INSTALLED = sorted(entry.dist.name for entry in importlib_metadata.entry_points(group="vkcore"))


@pytest.mark.parametrize("name", INSTALLED)
def test_plugin_keeps_the_contract(name):
    assert_valid_plugin(name)
