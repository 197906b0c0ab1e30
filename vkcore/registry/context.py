"""Moved to vkcore.records."""

from vkcore.records import *  # noqa: F403
