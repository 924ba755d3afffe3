// A tile of a patch. It has a block to itself, in which each thread takes one segment.

constexpr u32 THREADS = 256, SEGMENT = 1024, CLASSES = 16;

struct Tile {
    // Of the base and the result. The addresses are multiples of 16.
    u64 addresses[2], hashes[2];
    // The bytes of the tile and of an element, and where in that the exponent is.
    u32 len, width, shift, mask;
    // The highest exponent that changed, the number of changes, and where they start in the list.
    u32 top, count, first, is_listed;
    // By class, the elements and the changes.
    u32 sizes[CLASSES], changed[CLASSES];
};

// An element by its rank within its class, and what is added to it.
struct Change {
    u32 rank, difference;
};

struct Tiles {
    Tile *tiles;
    Change *changes;
    u32 *listed;
};

// The 16 bytes at `at`, with zeros for those from `end` on.
__device__ inline Chunk load_chunk(u64 address, u32 at, u32 end) {
    if (at + 16 <= end) return *(const Chunk *)(address + at);
    Chunk chunk = {};
#pragma unroll
    for (u32 byte = 0; byte < 16; byte++) {
        if (at + byte < end) chunk.words[byte / 4] |= (u32)((const u8 *)address)[at + byte] << byte % 4 * 8;
    }
    return chunk;
}
