// Loads from memory that the dispatch does not write, which drivers may cache and reorder more freely.
#ifndef READONLY_GLSL
#define READONLY_GLSL
layout(buffer_reference, buffer_reference_align = 1) readonly restrict buffer ReadU8Ref { uint8_t v; };
layout(buffer_reference, buffer_reference_align = 2) readonly restrict buffer ReadU16Ref { uint16_t v; };
layout(buffer_reference, buffer_reference_align = 4) readonly restrict buffer ReadU32Ref { uint v; };
layout(buffer_reference, buffer_reference_align = 8) readonly restrict buffer ReadU32x2Ref { uvec2 v; };
layout(buffer_reference, buffer_reference_align = 16) readonly restrict buffer ReadU32x4Ref { uvec4 v; };
#define READ_8(base, i) uint(ReadU8Ref((base) + uint64_t(i)).v)
#define READ_16(base, i) uint(ReadU16Ref((base) + uint64_t(i) * 2ul).v)
#define READ_32(base, i) ReadU32Ref((base) + uint64_t(i) * 4ul).v
#define READ_32x2(base, i) ReadU32x2Ref((base) + uint64_t(i) * 8ul).v
#define READ_32x4(base, i) ReadU32x4Ref((base) + uint64_t(i) * 16ul).v

// The same as load_float4, for memory that the dispatch does not write.
vec4 read_float4(uint64_t base, int type, uint i) {
    if (type == F32) return uintBitsToFloat(READ_32x4(base, i));
    uvec2 bits = READ_32x2(base, i);
    return vec4(unpack_pair(type, bits.x), unpack_pair(type, bits.y));
}
#endif
