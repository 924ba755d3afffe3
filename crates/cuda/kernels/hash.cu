// XXH3-64 of tiles of over 240 bytes. A segment is one of the hash's blocks, whose sums do not depend on
// those before it, so only the scrambling between blocks is serial.

// The hash's default secret.
__constant__ u64 SECRET[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};
constexpr u64 PRIME_32 = 0x9e3779b1, PRIME_64 = 0x9e3779b185ebca87;
__constant__ u64 FIRST_SUMS[8] = {
    0xc2b2ae3d,         PRIME_64,   0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME_32,
};
constexpr u32 STRIPE = 64, LANES = 8;

// The word of the secret at `byte`, which is no multiple of 8.
__device__ inline u64 secret_at(u32 byte) {
    return SECRET[byte / 8] >> byte % 8 * 8 | SECRET[byte / 8 + 1] << (64 - byte % 8 * 8);
}

__device__ inline void mix(u64 (&sums)[LANES], u32 lane, u64 value, u64 key) {
    const u64 keyed = value ^ key;
    sums[lane ^ 1] += value;
    sums[lane] += (keyed & 0xffffffff) * (keyed >> 32);
}

// The grid's second axis says which of a tile's two addresses to hash.
extern "C" __global__ void __launch_bounds__(THREADS) hash_tiles(const Tiles all) {
    __shared__ u64 by_segment[THREADS][LANES], totals[LANES];
    Tile &tile = all.tiles[blockIdx.x];
    const u64 address = tile.addresses[blockIdx.y];
    const u32 len = tile.len, last = (len - 1) / SEGMENT, start = threadIdx.x * SEGMENT;

    u64 sums[LANES] = {};
    for (u32 stripe = 0; stripe < SEGMENT / STRIPE && start + (stripe + 1) * STRIPE < len; stripe++) {
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane += 2) {
            const Chunk chunk = *(const Chunk *)(address + start + stripe * STRIPE + lane * 8);
            mix(sums, lane, chunk.words[0] | (u64)chunk.words[1] << 32, SECRET[stripe + lane]);
            mix(sums, lane + 1, chunk.words[2] | (u64)chunk.words[3] << 32, SECRET[stripe + lane + 1]);
        }
    }
    if (threadIdx.x == last) {
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane++) {
            const u8 *bytes = (const u8 *)address + len - STRIPE + lane * 8;
            u64 value = 0;
            for (u32 byte = 0; byte < 8; byte++) value |= (u64)bytes[byte] << byte * 8;
            mix(sums, lane, value, secret_at(sizeof(SECRET) - STRIPE - 7 + lane * 8));
        }
    }
#pragma unroll
    for (u32 lane = 0; lane < LANES; lane++) by_segment[threadIdx.x][lane] = sums[lane];
    __syncthreads();

    if (threadIdx.x < LANES) {
        u64 total = FIRST_SUMS[threadIdx.x];
        const u64 key = SECRET[(sizeof(SECRET) - STRIPE) / 8 + threadIdx.x];
        for (u32 segment = 0; segment < last; segment++) {
            total += by_segment[segment][threadIdx.x];
            total = (total ^ total >> 47 ^ key) * PRIME_32;
        }
        totals[threadIdx.x] = (total + by_segment[last][threadIdx.x]) ^ secret_at(11 + threadIdx.x * 8);
    }
    __syncthreads();

    if (threadIdx.x == 0) {
        u64 hash = len * PRIME_64;
        for (u32 lane = 0; lane < LANES; lane += 2) {
            hash += totals[lane] * totals[lane + 1] ^ __umul64hi(totals[lane], totals[lane + 1]);
        }
        hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
        tile.hashes[blockIdx.y] = hash ^ hash >> 32;
    }
}
