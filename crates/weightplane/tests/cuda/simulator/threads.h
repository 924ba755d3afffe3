// Runs the kernels' own source on the CPU. Each thread of a block is a fiber, which gives way at barriers.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __constant__ static const
#define __shared__ static
#define __launch_bounds__(threads)

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

struct Fiber {
    enum { READY, AT_BARRIER, AT_BALLOT, DONE } state;
    jmp_buf place;
    unsigned ballot;
};
static Fiber fibers[1024];
static jmp_buf scheduler;
static std::function<void()> kernel_body;

static void give_way(decltype(Fiber::state) state) {
    fibers[threadIdx.x].state = state;
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void __syncthreads() { give_way(Fiber::AT_BARRIER); }

static unsigned __ballot_sync(unsigned, bool vote) {
    fibers[threadIdx.x].ballot = vote;
    give_way(Fiber::AT_BALLOT);
    return fibers[threadIdx.x].ballot;
}

static int __popc(unsigned bits) { return __builtin_popcount(bits); }

static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

template <class T>
static T atomicAdd(T *place, T value) { return (*place += value) - value; }

static void atomicMax(unsigned *place, unsigned value) { *place = *place > value ? *place : value; }

static void fiber_main() {
    for (;;) {
        give_way(Fiber::DONE);
        kernel_body();
    }
}

static void make_fibers() {
    for (threadIdx.x = 0; threadIdx.x < 1024; threadIdx.x++) {
        static ucontext_t start;
        getcontext(&start);
        start.uc_stack = {malloc(64 << 10), 0, 64 << 10};
        makecontext(&start, fiber_main, 0);
        if (!_setjmp(scheduler)) setcontext(&start);
    }
}

static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].place, 1);
}

// Lets a warp go on if all of it has voted.
static bool count_votes(Fiber *warp) {
    unsigned votes = 0;
    for (unsigned lane = 0; lane < 32; lane++) {
        if (warp[lane].state != Fiber::AT_BALLOT) return false;
        votes |= warp[lane].ballot << lane;
    }
    for (unsigned lane = 0; lane < 32; lane++) warp[lane].ballot = votes, warp[lane].state = Fiber::READY;
    return true;
}

static void run_block() {
    const unsigned count = blockDim.x;
    for (unsigned thread = 0; thread < count; thread++) fibers[thread].state = Fiber::READY;
    for (;;) {
        // Odd blocks go backwards, so that a missing barrier shows whichever thread should come first.
        for (unsigned turn = 0; turn < count; turn++) {
            const unsigned thread = blockIdx.x % 2 ? count - 1 - turn : turn;
            if (fibers[thread].state == Fiber::READY) resume(thread);
        }
        bool has_voted = false;
        for (unsigned warp = 0; warp < count; warp += 32) has_voted |= count_votes(fibers + warp);
        if (has_voted) continue;
        unsigned waiting = 0, done = 0;
        for (unsigned thread = 0; thread < count; thread++) {
            done += fibers[thread].state == Fiber::DONE;
            if (fibers[thread].state == Fiber::AT_BARRIER) waiting++, fibers[thread].state = Fiber::READY;
        }
        if (done == count) return;
        if (waiting != count) abort();
    }
}

static void run_grid(Index grid, unsigned threads, std::function<void()> body) {
    static const bool are_made = (make_fibers(), true);
    gridDim = grid, blockDim = {threads, 1}, kernel_body = body;
    for (blockIdx.y = 0; are_made && blockIdx.y < grid.y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
    }
}
