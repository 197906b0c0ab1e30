"""Checks whether a plugin's patterns and passes rewrite a model."""

from collections.abc import Callable, Sequence
from typing import Any

from vkcore.program.program import Program
from vkcore.registry.discovery import normalize
from vkcore.testing.comparison import assert_matches_eager


def assert_fires(
    plugin: str, model: Callable[..., Any], args: Sequence[Any], *, times: int | None = None, **options: Any
) -> Program:
    """Check that the plugin makes `times` rewrites, or at least one, and the result matches eager.

    If not, the message says where its patterns stopped matching. `options` go to `assert_matches_eager`, and ops
    around the rewrite may fall back.
    """
    plugin = normalize(plugin)
    options.setdefault("fallback", True)
    program = assert_matches_eager(model, args, **options)
    if plugin not in (enabled := [use.name for use in program.plugins]):
        raise AssertionError(f"{plugin} is not among the enabled plugins: {', '.join(enabled) or 'none'}")
    made = program.report.rewrites.get(plugin, 0)
    if made == 0 if times is None else made != times:
        misses = [f"{name} {why}" for name, why in program.report.near_misses.items() if name.startswith(f"{plugin}:")]
        wanted = "at least 1" if times is None else times
        raise AssertionError("\n".join([f"{plugin} made {made} rewrites, not {wanted}", *misses, str(program.report)]))
    return program


def assert_does_not_fire(plugin: str, model: Callable[..., Any], args: Sequence[Any], **options: Any) -> Program:
    """Check that the plugin is enabled and rewrites nothing, and the result matches eager."""
    return assert_fires(plugin, model, args, times=0, **options)
