"""Makes each call check what tracing assumed of the sizes beyond their bounds, such as that one is even."""

from functools import cache
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from vkcore.compiler.capture.branches import is_known_shortcut
from vkcore.compiler.capture.size_one import agrees_at_one
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer.sizes import Sizes
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.signature import Signature


def add_guards(graph: Graph, traced: Traced, signature: Signature, sizes: Sizes) -> list[str]:
    """Returns notes on the code that treats a size of 1 apart."""
    placeholders = traced.program.graph.find_nodes(op="placeholder")
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in placeholders])
    if not (shape_env := mode and mode.shape_env):
        return []
    of_ops = [guard.expr for guard in shape_env.guards if not _is_about_layout(guard.expr)]
    of_ops += [expr for expr in traced.stored_guards if not _is_about_layout(expr, may_be_the_models=True)]
    branches = {shape_env.replace(expr): where for expr, where in traced.branches.items()}
    lows = {symbol.value: symbol.low or 0 for symbol in signature.symbols}
    notes = []

    @cache
    def is_right_at_one(symbol: Any) -> bool:
        return traced.module is not None and agrees_at_one(traced.module, traced.program, traced.examples, symbol)

    for expr in dict.fromkeys([*map(shape_env.replace, of_ops), *branches]):
        symbols = sorted(expr.free_symbols, key=str)
        if not symbols or not all(sizes.known.get(symbol) in lows for symbol in symbols):
            continue  # what depends on data has asserts in the graph
        # With no axioms: by default the guards are among them, and each would prove itself.
        if shape_env._maybe_evaluate_static(expr, axioms=()) is sympy.true:
            ones = [item for item in symbols if lows[sizes.known[item]] <= 1 and _fails_at_one(expr, item)]
            if expr not in branches or not ones:
                continue
            if is_known_shortcut(branches[expr]):
                notes.append(f"{branches[expr]} treats a dynamic size of 1 apart. That is taken for a shortcut.")
                continue
            # Mostly a shortcut for one token or sample, so refusing that size untried would stop sound models.
            if all(map(is_right_at_one, ones)):
                continue
            notes.append(
                f"{branches[expr]} treats a dynamic size of 1 apart, so that size is refused. "
                "Compile a second program for it."
            )
        # PyTorch traces its ops as if sizes were above 1, and holds the graph good for 0 and 1 too.
        is_exact = expr in branches or expr.has(Mod, PythonMod)
        small = [] if is_exact else [sympy.Le(symbol, 1, evaluate=False) for symbol in symbols]
        holds = sizes.compute(sympy.Or(expr, *small, evaluate=False) if small else expr)
        if holds is None and not traced.exact_bounds:  # export proves it over the whole range of a Dim
            # Nothing here can evaluate it, so it is known to hold only where it was traced.
            examples = [getattr(sizes.known[symbol].size, "example", None) for symbol in symbols]
            if None not in examples:
                holds = sizes.compute(expr := sympy.And(*map(sympy.Eq, symbols, examples)))
        if isinstance(holds, Value):
            graph.append(Node("sym.guard", (holds, str(sizes.named(expr, None))), ()))
    return list(dict.fromkeys(notes))


def _is_about_layout(expr: Any, may_be_the_models: bool = False) -> bool:
    """PyTorch's ops test whether sizes coincide or divide each other to choose strides, which a Graph does not hold.

    Where sizes differ they take the general path, which is right for equal ones too.
    """
    if any(not part.args[1].is_number for part in expr.atoms(FloorDiv, Mod, PythonMod)):
        return True
    return any(not may_be_the_models or 1 in part.args for part in expr.atoms(sympy.Ne))


def _fails_at_one(expr: Any, symbol: Any) -> bool:
    try:
        return expr.subs(symbol, 1) is sympy.false
    except ZeroDivisionError:
        return False
