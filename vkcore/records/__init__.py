"""The records that plugins' hooks return, and what the compiler hands to their passes and patterns."""

from vkcore.program.op_names import OpSchema
from vkcore.records.context import Match, PassContext
from vkcore.records.ops import Decomposition, Ephemeral, HostOp, OpImpl, Refusal, ResizeFn
from vkcore.records.rewrites import PHASES, Pass, Pattern

__all__ = [
    "PHASES",
    "Decomposition",
    "Ephemeral",
    "HostOp",
    "Match",
    "OpImpl",
    "OpSchema",
    "Pass",
    "PassContext",
    "Pattern",
    "Refusal",
    "ResizeFn",
]
