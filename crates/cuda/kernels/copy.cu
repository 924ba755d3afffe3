// The strided copy. Either side may be pinned host memory.

struct Axis {
    u64 count, from, to;
};

struct Copy {
    u64 from, to;
    // If given, the positions along axis 0 on that side.
    const u64 *from_rows, *to_rows;
    // The bytes that a thread moves at once, and how many such moves there are.
    u64 unit, units;
    u64 rank;
    Axis axes[16];
};

extern "C" __global__ void copy_strided(const Copy copy) {
    for (u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x; index < copy.units;
         index += (u64)gridDim.x * blockDim.x) {
        u64 from = copy.from, to = copy.to, rest = index;
        for (u32 axis = (u32)copy.rank - 1; axis > 0; axis--) {
            u64 position = rest % copy.axes[axis].count;
            rest /= copy.axes[axis].count;
            from += position * copy.axes[axis].from;
            to += position * copy.axes[axis].to;
        }
        from += (copy.from_rows ? copy.from_rows[rest] : rest) * copy.axes[0].from;
        to += (copy.to_rows ? copy.to_rows[rest] : rest) * copy.axes[0].to;
        switch (copy.unit) {
            case 16: *(Chunk *)to = *(const Chunk *)from; break;
            case 8: *(u64 *)to = *(const u64 *)from; break;
            case 4: *(u32 *)to = *(const u32 *)from; break;
            case 2: *(u16 *)to = *(const u16 *)from; break;
            default: *(u8 *)to = *(const u8 *)from;
        }
    }
}
