// Turns the elements that changed into ranks within classes of exponents, and back. The host codes them.

// By class, a count for each thread. The spare column keeps the classes in different banks.
typedef u32 Counts[CLASSES][THREADS + 1];

// What the threads of a block need of their tile.
struct Segment {
    u64 base, result;
    u32 start, end, width, shift, mask;

    __device__ explicit Segment(const Tile &tile)
        : base(tile.addresses[0]), result(tile.addresses[1]), start(threadIdx.x * SEGMENT),
          end(start + SEGMENT < tile.len ? start + SEGMENT : tile.len), width(tile.width), shift(tile.shift),
          mask(tile.mask) {}

    __device__ u32 exponent(u32 element) const { return element >> shift & mask; }

    __device__ u32 class_of(u32 element, u32 top) const {
        const u32 below = exponent(element) > top ? 0 : top + 1 - exponent(element);
        return below < CLASSES ? below : CLASSES - 1;
    }

    // Calls `visit` with the place of each element, and its value in the base and in the result.
    template <class Visit>
    __device__ void each(Visit visit) const {
        const u32 ones = ~0u >> (32 - 8 * width);
        for (u32 at = start; at < end; at += 16) {
            const Chunk olds = load_chunk(base, at, end);
            const Chunk news = result == base ? olds : load_chunk(result, at, end);
#pragma unroll
            for (u32 word = 0; word < 4; word++) {
#pragma unroll 1
                for (u32 byte = 0; byte < 4 && at + 4 * word + byte < end; byte += width) {
                    visit(at + 4 * word + byte, olds.words[word] >> 8 * byte & ones,
                          news.words[word] >> 8 * byte & ones);
                }
            }
        }
    }
};

__device__ inline void clear(Counts &counts) {
    for (u32 kind = 0; kind < CLASSES; kind++) counts[kind][threadIdx.x] = 0;
}

// Replaces each count with the sum of those before it, and writes each class's total.
__device__ inline void accumulate(Counts &counts, u32 *totals) {
    __syncthreads();
    if (threadIdx.x < CLASSES) {
        u32 sum = 0;
        for (u32 thread = 0; thread < THREADS; thread++) {
            const u32 own = counts[threadIdx.x][thread];
            counts[threadIdx.x][thread] = sum;
            sum += own;
        }
        totals[threadIdx.x] = sum;
    }
    __syncthreads();
}

// Gives each thread the rank of its first element of each class.
__device__ inline void find_ranks(Tile &tile, const Segment &segment, Counts &ranks) {
    const u32 top = tile.top;
    clear(ranks);
    segment.each([&](u32, u32 old, u32) { ranks[segment.class_of(old, top)][threadIdx.x]++; });
    accumulate(ranks, tile.sizes);
}

extern "C" __global__ void __launch_bounds__(THREADS) count_classes(const Tiles all) {
    __shared__ Counts ranks;
    Tile &tile = all.tiles[blockIdx.x];
    find_ranks(tile, Segment(tile), ranks);
}

// Lists the changes by class and rank, unless they would take over half of the tile's bytes.
extern "C" __global__ void __launch_bounds__(THREADS) find_changes(const Tiles all) {
    __shared__ Counts ranks, places;
    Tile &tile = all.tiles[blockIdx.x];
    const Segment segment(tile);
    u32 count = 0, top = 0;
    segment.each([&](u32, u32 old, u32 now) {
        count += old != now;
        if (old != now && segment.exponent(old) > top) top = segment.exponent(old);
    });
    if (count > 0) {
        atomicAdd(&tile.count, count);
        atomicMax(&tile.top, top);
    }
    __syncthreads();
    count = *(volatile u32 *)&tile.count;
    top = *(volatile u32 *)&tile.top;
    if (count * sizeof(Change) > tile.len / 2) return;
    if (threadIdx.x == 0) {
        tile.first = atomicAdd(all.listed, count);
        tile.is_listed = 1;
    }
    if (count == 0) return;

    clear(ranks);
    clear(places);
    segment.each([&](u32, u32 old, u32 now) {
        ranks[segment.class_of(old, top)][threadIdx.x]++;
        places[segment.class_of(old, top)][threadIdx.x] += old != now;
    });
    accumulate(ranks, tile.sizes);
    accumulate(places, tile.changed);
    for (u32 kind = 0, first = tile.first; kind < CLASSES; first += tile.changed[kind++]) {
        places[kind][threadIdx.x] += first;
    }
    segment.each([&](u32, u32 old, u32 now) {
        const u32 kind = segment.class_of(old, top), rank = ranks[kind][threadIdx.x]++;
        if (old != now) all.changes[places[kind][threadIdx.x]++] = Change{rank, now - old};
    });
}

// Changes the base in place. A thread writes only its own segment, after all have counted theirs.
extern "C" __global__ void __launch_bounds__(THREADS) apply_changes(const Tiles all) {
    __shared__ Counts ranks, places;
    __shared__ u32 ends[CLASSES];
    Tile &tile = all.tiles[blockIdx.x];
    if (tile.count == 0) return;
    const Segment segment(tile);
    find_ranks(tile, segment, ranks);
    for (u32 kind = 0, first = tile.first; kind < CLASSES; first += tile.changed[kind++]) {
        u32 low = first, high = first + tile.changed[kind];
        if (threadIdx.x == 0) ends[kind] = high;
        while (low < high) {
            const u32 middle = low + (high - low) / 2;
            if (all.changes[middle].rank < ranks[kind][threadIdx.x]) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        places[kind][threadIdx.x] = low;
    }
    __syncthreads();
    const u32 top = tile.top;
    segment.each([&](u32 at, u32 old, u32) {
        const u32 kind = segment.class_of(old, top), rank = ranks[kind][threadIdx.x]++;
        u32 &place = places[kind][threadIdx.x];
        if (place == ends[kind] || all.changes[place].rank != rank) return;
        const u32 now = old + all.changes[place++].difference;
        for (u32 byte = 0; byte < segment.width; byte++) ((u8 *)segment.base)[at + byte] = now >> 8 * byte;
    });
}
