"""The numbers that Python and compiled shaders agree on.

Plugins ship SPIR-V with these numbers built in, so none of them may ever change. To add one, raise ABI_VERSION here
and VK_ABI in shaders/vkcore.glsl, and keep serving the shaders that state an earlier version.

Version 1 is SPIR-V that states no version. Version 2 added the numbers that a shader reads from memory (VK_NUMBER).
"""

ABI_VERSION = 2

# The push constants that every shader starts with, and their struct codes. GLSL spells them as VK_HEADER.
HEADER = ("vk_status", "vk_first_group", "vk_dispatch")
HEADER_FORMAT = "<QII"

NO_TYPE = -1  # the type code of an optional tensor that is absent
TYPE_CODES = {
    "float32": 0,
    "float16": 1,
    "bfloat16": 2,
    "int64": 3,
    "int32": 4,
    "int16": 5,
    "int8": 6,
    "uint8": 7,
    "bool": 8,
}

# Each instruction of a formula, with its opcode in shaders/formula.glsl and the number of its operands.
INSTRUCTIONS = {
    "copy": (1, 1),
    "neg": (2, 1),
    "abs": (3, 1),
    "floor": (4, 1),
    "ceil": (5, 1),
    "trunc": (6, 1),
    "round": (7, 1),
    "sqrt": (8, 1),
    "rsqrt": (9, 1),
    "exp": (10, 1),
    "expm1": (11, 1),
    "log": (12, 1),
    "log1p": (13, 1),
    "sin": (14, 1),
    "cos": (15, 1),
    "tanh": (16, 1),
    "sigmoid": (17, 1),
    "erf": (18, 1),
    "gelu": (19, 1),
    "add": (20, 2),
    "sub": (21, 2),
    "mul": (22, 2),
    "div": (23, 2),
    "min": (24, 2),
    "max": (25, 2),
    "pow": (26, 2),
    "fmod": (27, 2),
    "eq": (28, 2),
    "ne": (29, 2),
    "lt": (30, 2),
    "le": (31, 2),
    "select": (32, 3),
}
# A step of a formula is one word. These are the bits where its rounding, and each operand's register, begin.
ROUNDING_SHIFT = 8
OPERAND_SHIFTS = (10, 15, 20)
ROUNDINGS = {"": 0, "float16": 1, "bfloat16": 2}
# A formula's registers hold its inputs, then its numbers, then the result of each step.
MAX_INPUTS, MAX_NUMBERS, MAX_STEPS = 6, 8, 16

# A VK_NUMBER's slot is 0 or 1 for those two values. From this slot on, it counts the 32-bit words of a table whose
# first two words hold the address of the fault status.
FIRST_NUMBER_SLOT = 2
