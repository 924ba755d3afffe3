// Counts a router's picks and sends them to replicas, with the result that the host gives.

constexpr u32 WARP = 32, ROUTE_THREADS = 512;

struct Route {
    u64 picks, routed, len, is_wide;
    // The replica counts and the starts of `experts` experts, and then the slots.
    const u32 *table;
    u64 *totals;
    u64 experts, nowhere, offset;
};

// A negative id reads as a huge one.
__device__ inline u64 pick_at(const Route &route, u64 at) {
    return route.is_wide ? ((const u64 *)route.picks)[at] : ((const u32 *)route.picks)[at];
}

__device__ inline void send(const Route &route, u64 at, u64 slot) {
    if (route.is_wide) {
        ((u64 *)route.routed)[at] = slot;
    } else {
        ((u32 *)route.routed)[at] = (u32)slot;
    }
}

// Only an expert with replicas needs its picks in order. So each of those has a block that reads all
// picks, and the blocks after the first `experts` share out the rest.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS) count_and_route(const Route route) {
    const u32 *counts = route.table, *starts = counts + route.experts, *slots = starts + route.experts;
    if (blockIdx.x >= route.experts) {
        u64 at = (blockIdx.x - route.experts) * ROUTE_THREADS + threadIdx.x;
        if (at >= route.len) return;
        u64 expert = pick_at(route, at);
        if (expert >= route.experts) {
            send(route, at, route.nowhere);
        } else if (counts[expert] == 1) {
            send(route, at, slots[starts[expert]]);
            atomicAdd(&route.totals[expert], 1ull);
        }
        return;
    }
    const u32 expert = blockIdx.x, replicas = counts[expert];
    if (replicas == 1) return;

    __shared__ u32 found[ROUTE_THREADS / WARP];
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u64 rounds = (route.len + ROUTE_THREADS - 1) / ROUTE_THREADS, first = warp * rounds * WARP + lane;
    auto is_own = [&](u64 at) { return at < route.len && pick_at(route, at) == expert; };
    u32 own = 0;
    for (u64 round = 0; round < rounds; round++) {
        own += __popc(__ballot_sync(~0u, is_own(first + round * WARP)));
    }
    if (lane == 0) {
        found[warp] = own;
        atomicAdd(&route.totals[expert], (u64)own);
    }
    __syncthreads();
    u32 turn = route.offset % replicas;
    for (u32 earlier = 0; earlier < warp; earlier++) turn += found[earlier];
    for (u64 round = 0; round < rounds; round++) {
        const u64 at = first + round * WARP;
        const u32 lanes = __ballot_sync(~0u, is_own(at));
        if (lanes >> lane & 1) {
            send(route, at, slots[starts[expert] + (turn + __popc(lanes & ((1u << lane) - 1))) % replicas]);
        }
        turn += __popc(lanes);
    }
}
