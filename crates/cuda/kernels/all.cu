// Every kernel. `scripts/kernels` compiles this to all.ptx, which the library embeds.
// A kernel takes one struct, which has a twin in ../src.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// The widest load.
struct alignas(16) Chunk {
    u32 words[4];
};

#include "copy.cu"
#include "route.cu"
#include "tile.cu"
#include "hash.cu"
#include "changes.cu"
