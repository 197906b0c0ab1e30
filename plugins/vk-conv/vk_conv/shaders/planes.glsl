// For kernels that treat each channel of each image alike. Python's side is planes.py.
// x: floats [images, channels, *INPUT_SIZE] with any strides. y: `count` floats [images, channels, *RESULT_SIZE], dense,
// or with CHANNELS_LAST dense in that order. Define MORE_PARAMS first.
layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t y; MORE_PARAMS uint count; uint channels;
    uint image_step; uint channel_step; uint step_0; uint step_1; uint step_2;
    uint in_0; uint in_1; uint in_2; uint out_0; uint out_1; uint out_2;
};
#include "geometry.glsl"

CONSTANT int X_TYPE = F32; CONSTANT int Y_TYPE = F32;
CONSTANT bool CHANNELS_LAST = false;

struct Place { uint image; uint channel; uvec3 at; };

// Returns the plane, which is one channel of one image, and the position of element i of y.
Place locate(uint i) {
    uvec4 at = unflatten(CHANNELS_LAST ? i / channels : i, RESULT_SIZE, reciprocal(RESULT_SIZE));
    return CHANNELS_LAST ? Place(at.w, i % channels, at.xyz) : Place(at.w / channels, at.w % channels, at.xyz);
}

// The offset in x of position `source`, in the same plane as `place`.
uint offset_of(Place place, uvec3 source) {
    return place.image * image_step + place.channel * channel_step + source.x * step_0 + source.y * step_1 + source.z * step_2;
}

float load_at(Place place, uvec3 source) { return load_float(x, X_TYPE, offset_of(place, source)); }
