#version 460
#include "vkcore.glsl"
#include "readonly.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t moments; uint pixels; uint channels; uint slab; };
CONSTANT int X_TYPE = F32;
CONSTANT uint QUADS = 16;  // A workgroup takes this many runs of four channels.
CONSTANT uint AHEAD = 8;  // A thread issues this many loads before it waits for one.
const uint LINES = WORKGROUP / QUADS;

// `squares` is the sum of squared distances from `mean`, which does not cancel as a sum of plain squares would.
struct Moments { vec4 mean; vec4 squares; float count; };
shared Moments found[WORKGROUP];

Moments merged(Moments a, Moments b) {
    if (b.count == 0.0) return a;
    float count = a.count + b.count, share = a.count == 0.0 ? 1.0 : b.count / count;
    vec4 gap = b.mean - a.mean;
    return Moments(a.mean + gap * share, a.squares + b.squares + gap * (gap * (a.count * share)), count);
}

// x: dense [images, pixels, channels], where 4 divides channels. The pixels are cut into slabs of `slab`.
// moments: float32 [images, channels, slabs, 2], each the mean of a slab and its squared distances from that mean.
void main() {
    uint width = channels / 4u, blocks = (width + QUADS - 1u) / QUADS, slabs = (pixels + slab - 1u) / slab;
    uint t = gl_LocalInvocationID.x, quad = group_index() % blocks * QUADS + t % QUADS;
    uint own_slab = group_index() / blocks % slabs, image = group_index() / blocks / slabs;
    uint end = quad < width ? min(pixels, (own_slab + 1u) * slab) : 0u;
    Moments own = Moments(vec4(0.0), vec4(0.0), 0.0);
    for (uint first = own_slab * slab + t / QUADS; first < end; first += AHEAD * LINES) {
        vec4 held[AHEAD];
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) held[i] = read_float4(x, X_TYPE, (image * pixels + min(first + i * LINES, end - 1u)) * width + quad);
        Moments fresh = Moments(vec4(0.0), vec4(0.0), float(min(AHEAD, (end - first + LINES - 1u) / LINES)));
        [[unroll]] for (uint i = 1u; i < AHEAD; i++) if (first + i * LINES < end) fresh.mean += held[i] - held[0];
        fresh.mean = held[0] + fresh.mean / fresh.count;
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) if (first + i * LINES < end) fresh.squares += (held[i] - fresh.mean) * (held[i] - fresh.mean);
        own = merged(own, fresh);
    }
    [[unroll]] for (uint active_threads = WORKGROUP / 2u; active_threads >= QUADS; active_threads /= 2u) {
        if (t >= active_threads && t < 2u * active_threads) found[t] = own;
        barrier();
        if (t < active_threads) own = merged(own, found[t + active_threads]);
    }
    if (t >= QUADS || quad >= width) return;
    [[unroll]] for (uint i = 0u; i < 4u; i++)
        AT_32x2(moments, (image * channels + 4u * quad + i) * slabs + own_slab) = floatBitsToUint(vec2(own.mean[i], own.squares[i]));
}
