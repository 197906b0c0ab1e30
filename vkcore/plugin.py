"""Everything that a plugin may use. Importing it imports neither torch nor Vulkan."""

from vkcore.errors import VkcoreError
from vkcore.files import cache_folder
from vkcore.hookspecs import hookimpl
from vkcore.kernel import tuning
from vkcore.kernel.abi import TYPE_CODES
from vkcore.kernel.blocks import packed_part
from vkcore.kernel.call import Call
from vkcore.kernel.dispatch import Part, walk
from vkcore.kernel.features import Features
from vkcore.kernel.formula import MAX_EPILOGUE_OPERANDS, Expr, fits
from vkcore.kernel.shader import Shader
from vkcore.kernel.tensor import Tensor
from vkcore.kernel.tiles import tile
from vkcore.program.arrays import from_torch, to_torch
from vkcore.program.dtypes import FLOATS, GPU_DTYPES, INTEGERS
from vkcore.program.graph import Dim, Epilogue, Graph, Node, Norm, Value, map_values
from vkcore.program.op_names import DEQUANTIZE, OpSchema, Trait
from vkcore.program.packed_modules import set_packed_weight
from vkcore.program.packed_weight import PackedWeight
from vkcore.program.weight_format import WeightFormat
from vkcore.records import (
    Decomposition,
    Ephemeral,
    HostOp,
    Match,
    OpImpl,
    Pass,
    PassContext,
    Pattern,
    Refusal,
    ResizeFn,
)
from vkcore.records.bounds import Bound
from vkcore.records.emulation import Emulation

__all__ = [
    "DEQUANTIZE",
    "FLOATS",
    "GPU_DTYPES",
    "INTEGERS",
    "MAX_EPILOGUE_OPERANDS",
    "TYPE_CODES",
    "Bound",
    "Call",
    "Decomposition",
    "Dim",
    "Emulation",
    "Ephemeral",
    "Epilogue",
    "Expr",
    "Features",
    "Graph",
    "HostOp",
    "Match",
    "Node",
    "Norm",
    "OpImpl",
    "OpSchema",
    "PackedWeight",
    "Part",
    "Pass",
    "PassContext",
    "Pattern",
    "Refusal",
    "ResizeFn",
    "Shader",
    "Tensor",
    "Trait",
    "Value",
    "VkcoreError",
    "WeightFormat",
    "cache_folder",
    "fits",
    "from_torch",
    "hookimpl",
    "map_values",
    "packed_part",
    "set_packed_weight",
    "tile",
    "to_torch",
    "tuning",
    "walk",
]
