"""Merges projections, norms and elementwise ops into fewer dispatches."""

from collections.abc import Iterator

from vk_fusion import chains, norms
from vk_fusion.epilogues import fuse_epilogues
from vk_fusion.projections import merge_projections
from vk_fusion.rows import hoist_slices
from vkcore.plugin import FLOATS, Expr, OpImpl, OpSchema, Pass, Pattern, ResizeFn, Trait, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    return norms.patterns()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("kept-rows", hoist_slices, phase="fuse", before=["chains", "merge-projections", "epilogues"])
    yield Pass("chains", chains.fuse_chains, phase="fuse")
    yield Pass("merge-projections", merge_projections, phase="fuse", after=["chains"])
    yield Pass("epilogues", fuse_epilogues, phase="fuse", after=["chains", "merge-projections"])
    yield Pass("prologues", norms.fold_into_projections, phase="fuse", after=["merge-projections", "epilogues"])


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(chains.ELEMENTWISE, ("steps", "inputs"))
    yield OpSchema(norms.RMS_NORM, ("x", "weight", "eps"), traits=[Trait.RMS_NORM])
    yield OpImpl(
        chains.ELEMENTWISE, chains.build_elementwise, formula=lambda node, steps, xs: Expr.from_steps(steps, xs)
    )
    yield OpImpl(norms.RMS_NORM, norms.build_norm, dtypes=FLOATS, takes_epilogue=True, bound=norms.norm_bound)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(chains.ELEMENTWISE, chains.elementwise_shape)
    yield ResizeFn(norms.RMS_NORM, lambda x, weight, eps: x.shape)
