#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t chosen; uint64_t tiles; uint pairs; uint tile_count; };
#include "choices.glsl"
CONSTANT uint TILE_ROWS = 64;
const uint TILE_WORDS = TILE_ROWS + 2u;

shared uint counts[EXPERTS], found_by_subgroup[WORKGROUP / SUBGROUP];

// A stable counting sort of the pairs by expert, in which each expert starts a new tile. One workgroup an expert.
// chosen: [pairs]. tiles: int32 [tile_count, TILE_ROWS + 2]: a tile's number of pairs, its expert, and those pairs.
// The tiles that are left over have 0 pairs.
void main() {
    uint expert = group_index();
    for (uint e = local_index(); e < EXPERTS; e += WORKGROUP) counts[e] = 0u;
    barrier();
    // Each subgroup takes a run of the pairs.
    uint run = (pairs + WORKGROUP - 1u) / WORKGROUP * SUBGROUP, start = gl_SubgroupID * run, end = min(start + run, pairs), found = 0u;
    for (uint pair = start + gl_SubgroupInvocationID; pair < end; pair += SUBGROUP) {
        uint choice = expert_of(pair);
        atomicAdd(counts[choice], 1u);
        found += uint(choice == expert);
    }
    found = subgroupAdd(found);
    if (subgroupElect()) found_by_subgroup[gl_SubgroupID] = found;
    barrier();

    uvec2 taken = uvec2(0u);  // the tiles of the earlier experts, and of all
    for (uint e = gl_SubgroupInvocationID; e < EXPERTS; e += SUBGROUP) taken += (counts[e] + TILE_ROWS - 1u) / TILE_ROWS * uvec2(e < expert, 1u);
    taken = subgroupAdd(taken);
    for (uint i = local_index(); i * TILE_ROWS < counts[expert]; i += WORKGROUP) {
        AT_32(tiles, (taken.x + i) * TILE_WORDS) = min(counts[expert] - i * TILE_ROWS, TILE_ROWS);
        AT_32(tiles, (taken.x + i) * TILE_WORDS + 1u) = expert;
    }
    for (uint tile = taken.y + expert + local_index() * EXPERTS; tile < tile_count; tile += WORKGROUP * EXPERTS) AT_32(tiles, tile * TILE_WORDS) = 0u;

    uint placed = 0u;
    for (uint i = 0u; i < gl_SubgroupID; i++) placed += found_by_subgroup[i];
    for (uint first = start; first < end; first += SUBGROUP) {
        uint pair = first + gl_SubgroupInvocationID, is_own = uint(pair < end && expert_of(min(pair, end - 1u)) == expert);
        uint place = placed + subgroupExclusiveAdd(is_own);
        if (is_own != 0u) AT_32(tiles, (taken.x + place / TILE_ROWS) * TILE_WORDS + 2u + place % TILE_ROWS) = pair;
        placed += subgroupAdd(is_own);
    }
}
