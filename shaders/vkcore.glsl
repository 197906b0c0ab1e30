// What every shader includes: tensor access by address, workgroup indices and fault reports.
#ifndef VKCORE_GLSL
#define VKCORE_GLSL
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_KHR_shader_subgroup_shuffle : require

// A specialization constant, set by name from Python. The build numbers them.
#define CONSTANT layout(constant_id = VK_NEXT_ID) const

layout(local_size_x_id = 0) in;
#define WORKGROUP gl_WorkGroupSize.x
CONSTANT uint SUBGROUP = 4;
// The version of the header, type codes and opcodes that this file shares with kernel/abi.py. Python only reads it.
CONSTANT uint VK_ABI = 2;

// Starts the push constants: layout(push_constant) uniform Params { VK_HEADER; uint64_t x; ... };
#define VK_HEADER uint64_t vk_status; uint vk_first_group; uint vk_dispatch
// The push constants of epilogue.glsl and of tiles.glsl.
#define EPILOGUE_PARAMS uint64_t y; uint64_t operand0; uint64_t operand1; uint64_t operand2
#define TILE_PARAMS uint64_t partials; uint64_t counters; uint rows; uint cols; uint depth; uint share

// Grids are one-dimensional, and the runtime splits large ones: use these, not gl_WorkGroupID.
#define group_index() (vk_first_group + gl_WorkGroupID.x)
#define thread_index() (group_index() * WORKGROUP + gl_LocalInvocationID.x)
// A thread's place in its workgroup, numbered so that each subgroup's lanes are neighbours.
#define local_index() (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)

const int NONE = -1, F32 = 0, F16 = 1, BF16 = 2, I64 = 3, I32 = 4, I16 = 5, I8 = 6, U8 = 7, BOOL = 8;
#define IS_FLOAT(type) ((type) <= BF16)
#define SIZE_OF(type) ((type) == I64 ? 8u : (type) == F32 || (type) == I32 ? 4u : (type) >= I8 ? 1u : 2u)
// The build asks the driver to preserve infinities and NaN in each shader that uses one of these.
#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)

layout(buffer_reference, buffer_reference_align = 1) buffer U8Ref { uint8_t v; };
layout(buffer_reference, buffer_reference_align = 2) buffer U16Ref { uint16_t v; };
layout(buffer_reference, buffer_reference_align = 4) buffer U32Ref { uint v; };
layout(buffer_reference, buffer_reference_align = 8) buffer U64Ref { uint64_t v; };
layout(buffer_reference, buffer_reference_align = 8) buffer U32x2Ref { uvec2 v; };
layout(buffer_reference, buffer_reference_align = 16) buffer U32x4Ref { uvec4 v; };

// Item i of an array of that width at `base`, which must be aligned to the width. All can be assigned to.
#define AT_8(base, i) U8Ref((base) + uint64_t(i)).v
#define AT_16(base, i) U16Ref((base) + uint64_t(i) * 2ul).v
#define AT_32(base, i) U32Ref((base) + uint64_t(i) * 4ul).v
#define AT_64(base, i) U64Ref((base) + uint64_t(i) * 8ul).v
#define AT_32x2(base, i) U32x2Ref((base) + uint64_t(i) * 8ul).v
#define AT_32x4(base, i) U32x4Ref((base) + uint64_t(i) * 16ul).v

// These test the bits, because drivers may assume that a float is never NaN.
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) > 0x7F800000u; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7FFFFFFFu) < 0x7F800000u; }
float with_sign_of(float x, float s) {
    return uintBitsToFloat((floatBitsToUint(x) & 0x7FFFFFFFu) | (floatBitsToUint(s) & 0x80000000u));
}

// Lavapipe 22's roundEven sends ties away from zero in subgroups of 16. Adding 2^23 rounds, as it leaves no fraction.
float round_even(float x) {
    uint size = floatBitsToUint(x) & 0x7FFFFFFFu;
    return size >= 0x4B000000u ? x : with_sign_of(float(floatBitsToUint(abs(x) + 8388608.0) - 0x4B000000u), x);
}

// The bits of the nearest half or bfloat16, with ties to even. Drivers differ in how their own conversions round.
uint half_bits(float x) {
    uint bits = floatBitsToUint(x), size = bits & 0x7FFFFFFFu;
    uint normal = min((size - 0x38000000u + 0xFFFu + ((size >> 13) & 1u)) >> 13, 0x7C00u);
    uint tiny = floatBitsToUint(uintBitsToFloat(size) + 0.5) - 0x3F000000u;  // floats near 0.5 step as tiny halves do
    return ((bits >> 16) & 0x8000u) | mix(mix(normal, tiny, size < 0x38800000u), 0x7E00u, size > 0x7F800000u);
}
uint bfloat_bits(float x) {
    uint bits = floatBitsToUint(x);
    return is_nan(x) ? 0x7FC0u : (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
}
// Vulkan lets packHalf2x16 round towards zero, and AMD's does: that biases every value, and turns an overflow into
// 65,504. So the built-in is used only where the runtime says that it rounds to nearest.
CONSTANT bool VK_PACKING_ROUNDS = false;
uint vk_pack_halves(vec2 x) {
    if (VK_PACKING_ROUNDS) return packHalf2x16(x);
    return half_bits(x.x) | half_bits(x.y) << 16;
}
#define packHalf2x16 vk_pack_halves

// The value of x after a trip through a tensor of a float type. NVIDIA's compiler would drop a packHalf2x16 here.
float round_to(int type, float x) {
    return type == F16 ? unpackHalf2x16(half_bits(x)).x : type == BF16 ? uintBitsToFloat(bfloat_bits(x) << 16) : x;
}
vec2 unpack_pair(int type, uint bits) {
    return type == F16 ? unpackHalf2x16(bits) : uintBitsToFloat(uvec2(bits << 16, bits & 0xFFFF0000u));
}

// This replaces packUint2x32, on which lavapipe 26 aborts in subgroups of 16.
uint64_t vk_join_words(uint low, uint high) { return uint64_t(high) << 32 | uint64_t(low); }
// This replaces a cast, because lavapipe 22 treats a widened int as positive in some comparisons.
int64_t vk_widen(int x) { return int64_t(vk_join_words(uint(x), uint(x >> 31))); }

// Element i of an integer or bool tensor.
int64_t load_int(uint64_t base, int type, uint i) {
    if (type == I64) return int64_t(AT_64(base, i));
    if (type == I32) return vk_widen(int(AT_32(base, i)));
    if (type == I16) return vk_widen(int(uint(AT_16(base, i)) << 16) >> 16);
    uint bits = uint(AT_8(base, i));
    return type == I8 ? vk_widen(int(bits << 24) >> 24) : int64_t(type == BOOL ? min(bits, 1u) : bits);
}

// Element i of a tensor of any type.
float load_float(uint64_t base, int type, uint i) {
    if (type == F32) return uintBitsToFloat(AT_32(base, i));
    if (IS_FLOAT(type)) return unpack_pair(type, uint(AT_16(base, i))).x;
    return type == I64 ? float(int64_t(AT_64(base, i))) : float(int(load_int(base, type, i)));
}

// Elements 4i to 4i + 3 of a float tensor whose base is aligned to four elements.
vec4 load_float4(uint64_t base, int type, uint i) {
    if (type == F32) return uintBitsToFloat(AT_32x4(base, i));
    uvec2 bits = AT_32x2(base, i);
    return vec4(unpack_pair(type, bits.x), unpack_pair(type, bits.y));
}

// Stores element i of an integer or bool tensor, wrapping as PyTorch's casts do.
void store_int(uint64_t base, int type, uint i, int64_t x) {
    if (type == I64) AT_64(base, i) = uint64_t(x);
    else if (type == I32) AT_32(base, i) = uint(x);
    else if (type == I16) AT_16(base, i) = uint16_t(uint(x));
    else AT_8(base, i) = uint8_t(type == BOOL ? uint(x != 0l) : uint(x));
}

// Stores element i of a tensor of any type.
void store_float(uint64_t base, int type, uint i, float x) {
    if (type == F32) AT_32(base, i) = floatBitsToUint(x);
    else if (IS_FLOAT(type)) AT_16(base, i) = uint16_t(type == F16 ? half_bits(x) : bfloat_bits(x));
    else if (type == BOOL) AT_8(base, i) = uint8_t(uint((floatBitsToUint(x) << 1) != 0u));
    else store_int(base, type, i, int64_t(x));
}

void store_float4(uint64_t base, int type, uint i, vec4 x) {
    if (type == F32) AT_32x4(base, i) = floatBitsToUint(x);
    else if (type == F16) AT_32x2(base, i) = uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
    else AT_32x2(base, i) = uvec2(bfloat_bits(x.x) | bfloat_bits(x.y) << 16, bfloat_bits(x.z) | bfloat_bits(x.w) << 16);
}

// Copies one element between tensors: bit for bit if the types agree, else converted as PyTorch does.
void copy_element(uint64_t from, int from_type, uint i, uint64_t to, int to_type, uint j) {
    if (from_type == to_type && SIZE_OF(to_type) == 2u) AT_16(to, j) = uint16_t(uint(AT_16(from, i)));
    else if (IS_FLOAT(from_type) || IS_FLOAT(to_type)) store_float(to, to_type, j, load_float(from, from_type, i));
    else store_int(to, to_type, j, load_int(from, from_type, i));
}

// A float that Python sets among a dispatch's `constants`, but that reaches the shader through memory, so that a new
// value needs no new pipeline. Declare it as VK_NUMBER(ALPHA), and read it as vk_number(ALPHA). The values 0 and 1
// stay constants. A dispatch with any other gets a table in place of the fault status, whose address starts the table.
#define VK_NUMBER(name) CONSTANT uint VK_SLOT_##name = 0
#define vk_number(name) vk_read_number(vk_status, VK_SLOT_##name)
CONSTANT bool VK_HAS_NUMBERS = false;
#define vk_fault_status (VK_HAS_NUMBERS ? AT_64(vk_status, 0) : vk_status)
layout(buffer_reference, buffer_reference_align = 4) readonly restrict buffer VkNumberRef { float v; };
float vk_read_number(uint64_t table, uint slot) { return slot < 2u ? float(slot) : VkNumberRef(table + 4ul * slot).v; }

// Fails the call with the dispatch's `fault` message. The shader goes on, and must stay within its tensors.
#define raise_fault(value) vk_raise_fault(vk_fault_status, vk_dispatch, int64_t(value))
// Whether an earlier dispatch raised a fault. Only for dispatches declared `guarded`.
#define has_fault() (U32Ref(vk_fault_status).v != 0u)

// Whether the driver has begun to end this subgroup's loops early, as lavapipe 22 does after 65,535 iterations.
#define loops_were_cut() vk_loops_were_cut(vk_dispatch)

bool vk_loops_were_cut(uint unknown) {
    uint rest = unknown | 8u;
    while (rest > 1u) rest >>= 1;
    return rest != 1u;
}

void vk_raise_fault(uint64_t status, uint dispatch, int64_t value) {
    // Counting down lets zero mean no fault while the earliest dispatch still wins.
    if (atomicMax(U32Ref(status).v, ~dispatch) < ~dispatch) AT_64(status, 1) = uint64_t(value);
}
#endif
