"""Makes each call check what tracing assumed of the sizes beyond their bounds, such as that one is even."""

from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from vkcore.compiler.capture import assumptions
from vkcore.compiler.capture.assumptions import Point
from vkcore.compiler.capture.exported import fake_mode_of
from vkcore.compiler.capture.small_sizes import unsafe_points
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer.sizes import Sizes
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.signature import Signature


def add_guards(graph: Graph, traced: Traced, signature: Signature, sizes: Sizes) -> list[str]:
    """Returns a note for each piece of code whose treatment of a size of 1 makes the program refuse that size."""
    mode = fake_mode_of(traced.original)
    if not (signature.symbols and mode and (shape_env := mode.shape_env)):
        return []
    lowest = {symbol.value: symbol.low or 0 for symbol in signature.symbols}
    lows = {expr: lowest[value] for expr, value in sizes.known.items() if value in lowest and expr.is_Symbol}
    examples = {symbol: getattr(sizes.known[symbol].size, "example", None) for symbol in lows}
    of_ops = [guard.expr for guard in shape_env.guards if not _is_about_layout(guard.expr)]
    of_ops += [expr for expr in traced.stored_guards if not _is_about_layout(expr, may_be_the_models=True)]
    asked = assumptions.updated(traced.asked, shape_env)
    of_model = [assumptions.condition(*item) for item in asked.items() if item[0].function in assumptions.CONVERSIONS]
    checked = []
    for expr in dict.fromkeys([*map(shape_env.replace, of_ops), *of_model]):
        symbols = sorted(expr.free_symbols, key=str)
        if not symbols or not expr.free_symbols <= lows.keys():
            continue  # a condition that depends on data has an assert in the graph
        # The guards are among the axioms by default, and then each would prove itself.
        if shape_env._maybe_evaluate_static(expr, axioms=()) is sympy.true:
            continue  # it holds for all sizes above 1, and smaller ones are examined below
        # PyTorch traces its ops as if sizes were above 1, and holds the graph good for 0 and 1 too.
        is_exact = expr in of_model or expr.has(Mod, PythonMod) or len(symbols) > 1
        condition = expr if is_exact else sympy.Or(expr, sympy.Le(symbols[0], 1, evaluate=False), evaluate=False)
        holds = sizes.compute(condition)
        # With exact bounds, export has proved the condition over the whole range of each Dim.
        if holds is None and not traced.exact_bounds and all(examples[symbol] is not None for symbol in symbols):
            # A program cannot evaluate it, so it is known to hold only where it was traced.
            expr = condition = sympy.And(*(sympy.Eq(symbol, examples[symbol]) for symbol in symbols))
            holds = sizes.compute(condition)
        if isinstance(holds, Value):
            graph.append(Node("sym.guard", (holds, str(sizes.named(expr, None))), ()))
            checked.append(condition)
    notes = []
    known = {symbol: example for symbol, example in examples.items() if example is not None}
    for point, where in unsafe_points(traced, {symbol: lows[symbol] for symbol in known}, known, checked):
        _refuse(graph, sizes, point)
        if where and 1 in point.values():
            notes.append(
                f"{where} treats a dynamic size of 1 apart, so that size is refused. Compile a second program for it."
            )
    return list(dict.fromkeys(notes))


def _refuse(graph: Graph, sizes: Sizes, point: Point) -> None:
    # Sympy takes sizes to be positive, so evaluating would turn `n != 0` into True.
    differences = [sympy.Ne(symbol, value, evaluate=False) for symbol, value in point.items()]
    holds = sizes.compute(sympy.Or(*differences, evaluate=False) if len(point) > 1 else differences[0])
    wording = " or ".join(f"{sizes.named(symbol, None)} != {value}" for symbol, value in point.items())
    graph.append(Node("sym.guard", (holds, wording), ()))


def _is_about_layout(expr: Any, may_be_the_models: bool = False) -> bool:
    """PyTorch's ops test whether sizes coincide or divide each other to choose strides, which a Graph does not hold.

    Where sizes differ they take the general path, which is right for equal ones too. A quotient that is fixed at a
    number is another matter: it counts the pieces of a split.
    """
    if isinstance(expr, sympy.Eq) and isinstance(expr.lhs, FloorDiv) and expr.rhs.is_Integer:
        return False
    if any(not part.args[1].is_number for part in expr.atoms(FloorDiv, Mod, PythonMod)):
        return True
    return any(not may_be_the_models or 1 in part.args for part in expr.atoms(sympy.Ne))
