// Reductions over a workgroup of at most 256 threads, and across workgroups. Every thread must call them.
#ifndef REDUCE_GLSL
#define REDUCE_GLSL
#extension GL_KHR_memory_scope_semantics : require
shared float vk_partials[256 / SUBGROUP];
shared uint vk_arrivals;

float group_sum(float x) {
    x = subgroupAdd(x);
    barrier();
    if (subgroupElect()) vk_partials[gl_SubgroupID] = x;
    barrier();
    float total = 0.0;
    [[unroll]] for (uint i = 0u; i < WORKGROUP / SUBGROUP; i++) total += vk_partials[i];
    return total;
}

// What it does with NaN depends on the driver.
float group_max(float x) {
    x = subgroupMax(x);
    barrier();
    if (subgroupElect()) vk_partials[gl_SubgroupID] = x;
    barrier();
    [[unroll]] for (uint i = 0u; i < WORKGROUP / SUBGROUP; i++) x = max(x, vk_partials[i]);
    return x;
}

// Memory through which workgroups of one dispatch hand partial results to the last of them.
layout(buffer_reference, buffer_reference_align = 4) coherent buffer SharedFloatRef { float v; };
layout(buffer_reference, buffer_reference_align = 16) coherent buffer SharedVec4Ref { vec4 v; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer CounterRef { uint v; };
#define PARTIAL(base, i) SharedFloatRef((base) + uint64_t(i) * 4ul).v
#define PARTIAL4(base, i) SharedVec4Ref((base) + uint64_t(i) * 16ul).v

// Unlike barrier(), this also orders what the workgroup's threads do to buffers.
void vk_buffer_barrier() {
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, gl_StorageSemanticsBuffer | gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

// True in the last of `count` workgroups to get here, which then sees the PARTIALs of all. Nobody waits.
// Every thread passes the two fences, since in Metal's language a fence may become a barrier for the whole workgroup.
bool is_last_group(uint64_t counters, uint counter, uint count) {
    memoryBarrier(gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsRelease);
    vk_buffer_barrier();
    if (gl_LocalInvocationID.x == 0u) {
        CounterRef arrivals = CounterRef(counters + uint64_t(counter) * 4ul);
        vk_arrivals = atomicAdd(arrivals.v, 1u, gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquireRelease) + 1u;
        if (vk_arrivals == count) arrivals.v = 0u;
    }
    vk_buffer_barrier();
    if (vk_arrivals != count) return false;
    memoryBarrier(gl_ScopeDevice, gl_StorageSemanticsBuffer, gl_SemanticsAcquire);
    return true;
}
#endif
