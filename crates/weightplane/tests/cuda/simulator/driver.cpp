// A stand-in for libcuda.so, for machines without a GPU. It checks our logic, and says nothing of the real
// driver or of speed. It is as awkward as CUDA allows:
//
// - The host cannot touch device memory, and new memory holds rubbish.
// - Queued work runs only when something waits for it, or on chosen streams at once.
// - Copies must stay within one allocation or pinned range, and calls need the context.

#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "threads.h"
#include "../../../../cuda/kernels/all.cu"

struct Stream;
// The work of a stream up to some count.
struct Point {
    Stream *stream;
    u64 count;
};
struct Work {
    Point after;
    std::function<void()> run;
};
typedef std::vector<std::function<void(Stream *)>> Graph;
struct Stream {
    std::deque<Work> queue;
    u64 done;
    Graph *capture;
    bool runs_ahead;
};

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_FOUND = 500, CAPTURING = 900 };
enum Kind { PLAIN, PINNED, DEVICE };

static const u64 ARENA_BYTES = 2ull << 30;
static const u64 ARENA = (u64)mmap(0, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
static std::mutex lock;
static u64 allocated, link_bytes, waits;
static std::map<u64, u64> ranges;
static Stream default_stream;
static std::set<Stream *> streams = {&default_stream};
static bool new_streams_run_ahead;
static thread_local int contexts;

#define CALL(name, ...) extern "C" Status name(__VA_ARGS__)
#define ENTER                              \
    std::lock_guard<std::mutex> held(lock); \
    if (!contexts) return INVALID_CONTEXT

static Kind kind_of(u64 address, u64 len) {
    auto next = ranges.upper_bound(address);
    if (next == ranges.begin() || address + len > (--next)->second) return PLAIN;
    return address - ARENA < ARENA_BYTES ? DEVICE : PINNED;
}

static void with_device_memory(const std::function<void()> &run) {
    mprotect((void *)ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE);
    run();
    mprotect((void *)ARENA, ARENA_BYTES, PROT_NONE);
}

static bool is_reached(Point point) { return !point.stream || point.stream->done >= point.count; }

static void reach(Point point) {
    while (!is_reached(point)) {
        reach(point.stream->queue.front().after);
        const Work work = point.stream->queue.front();
        point.stream->queue.pop_front();
        if (work.run) with_device_memory(work.run);
        point.stream->done++;
    }
}

static Point end_of(Stream *stream) { return {stream, stream->done + stream->queue.size()}; }

static Stream *stream_of(Stream *handle) { return (u64)handle <= 1 ? &default_stream : handle; }

// Does `action` on the stream now, or at each launch of the graph that it is capturing.
static Status submit(Stream *handle, std::function<void(Stream *)> action) {
    Stream *stream = stream_of(handle);
    if (stream->capture) return stream->capture->push_back(action), SUCCESS;
    action(stream);
    if (stream->runs_ahead) reach(end_of(stream));
    return SUCCESS;
}

static Status queue(Stream *handle, std::function<void()> run) {
    return submit(handle, [run](Stream *stream) { stream->queue.push_back({{}, run}); });
}

static Status copy_rows(u64 to, u64 to_pitch, u64 from, u64 from_pitch, u64 width, u64 rows, Stream *stream) {
    auto kinds = [=] { return std::pair(kind_of(to, (rows - 1) * to_pitch + width), kind_of(from, (rows - 1) * from_pitch + width)); };
    if (!kinds().first || !kinds().second || to_pitch < width || from_pitch < width) return INVALID_VALUE;
    return queue(stream, [=] {
        if (!kinds().first || !kinds().second) fputs("memory was freed under a queued copy\n", stderr), abort();
        if (kinds().first != kinds().second) link_bytes += width * rows;
        for (u64 row = 0; row < rows; row++) memcpy((u8 *)to + row * to_pitch, (u8 *)from + row * from_pitch, width);
    });
}

typedef std::function<std::function<void()>(void *)> Kernel;

template <class Arguments>
static Kernel bind(void (*kernel)(Arguments)) {
    return [kernel](void *given) { return [kernel, arguments = *(Arguments *)given] { kernel(arguments); }; };
}

static std::map<std::string, Kernel> KERNELS = {
    {"copy_strided", bind(copy_strided)},   {"count_and_route", bind(count_and_route)},
    {"hash_tiles", bind(hash_tiles)},       {"count_classes", bind(count_classes)},
    {"find_changes", bind(find_changes)},   {"apply_changes", bind(apply_changes)},
};

extern "C" void simulator_run_ahead(bool is_on) { new_streams_run_ahead = is_on; }
// The bytes that copy engines have moved between host and device, and the times that the host has waited.
extern "C" void simulator_counts(u64 *counts) { counts[0] = link_bytes, counts[1] = waits; }

CALL(cuGetErrorString, int, const char **text) { return *text = "the simulated driver refused it", SUCCESS; }
CALL(cuDriverGetVersion, int *version) { return *version = 12040, SUCCESS; }
CALL(cuInit, unsigned) { return SUCCESS; }
CALL(cuDeviceGetCount, int *count) { return *count = 1, SUCCESS; }
CALL(cuDeviceGet, int *device, int index) { return *device = index, SUCCESS; }
CALL(cuDevicePrimaryCtxRetain, void **context, int) { return *context = &lock, SUCCESS; }
CALL(cuCtxPushCurrent_v2, void *) { return contexts++, SUCCESS; }
CALL(cuCtxPopCurrent_v2, void **) { return contexts--, SUCCESS; }
CALL(cuThreadExchangeStreamCaptureMode, int *) { return SUCCESS; }
CALL(cuModuleLoadData, const char **module, const char *ptx) { ENTER; return *module = ptx, SUCCESS; }

CALL(cuModuleGetFunction, Kernel **kernel, const char *ptx, const char *name) {
    ENTER;
    if (!strstr(ptx, (".entry " + std::string(name) + "(").c_str())) return NOT_FOUND;
    return *kernel = &KERNELS.at(name), SUCCESS;
}

CALL(cuLaunchKernel, Kernel *kernel, u32 x, u32 y, u32, u32 threads, u32, u32, u32, Stream *stream, void **arguments) {
    ENTER;
    if (!x || !y) return INVALID_VALUE;
    return queue(stream, [=, body = (*kernel)(arguments[0])] { run_grid({x, y}, threads, body); });
}

CALL(cuMemAlloc_v2, u64 *address, u64 len) {
    ENTER;
    if (!len) return INVALID_VALUE;
    if (len > ARENA_BYTES - allocated - (8 << 10)) return OUT_OF_MEMORY;
    madvise((void *)ARENA, ARENA_BYTES, MADV_HUGEPAGE);  // Changing its protection is then quick.
    *address = ARENA + allocated, ranges[*address] = *address + len, allocated += (len / 4096 + 1) * 4096;
    return with_device_memory([&] { memset((void *)*address, 0xcd, len); }), SUCCESS;
}

CALL(cuCtxSynchronize) {
    ENTER;
    for (Stream *stream : streams) reach(end_of(stream));
    return waits++, SUCCESS;
}

CALL(cuMemFree_v2, u64 address) {
    ENTER;
    with_device_memory([&] { memset((void *)address, 0xdd, ranges.at(address) - address); });
    return ranges.erase(address), SUCCESS;
}

CALL(cuMemHostRegister_v2, u64 address, u64 len, u32) { ENTER; return ranges[address] = address + len, SUCCESS; }
CALL(cuMemHostUnregister, u64 address) { ENTER; return ranges.erase(address) ? SUCCESS : INVALID_VALUE; }

CALL(cuPointerGetAttributes, u32, int *, void **answers, u64 address) {
    ENTER;
    return *(u64 *)answers[1] = (*(u32 *)answers[0] = kind_of(address, 1)) ? address : 0, SUCCESS;
}

CALL(cuMemcpyAsync, u64 to, u64 from, u64 len, Stream *stream) { ENTER; return copy_rows(to, len, from, len, len, 1, stream); }

// The fields of CUDA_MEMCPY2D take a word each.
CALL(cuMemcpy2DAsync_v2, const u64 *copy, Stream *stream) {
    ENTER;
    return copy_rows(copy[11], copy[13], copy[4], copy[6], copy[14], copy[15], stream);
}

CALL(cuMemsetD8Async, u64 address, u8 byte, u64 len, Stream *stream) {
    ENTER;
    return kind_of(address, len) == DEVICE ? queue(stream, [=] { memset((void *)address, byte, len); }) : INVALID_VALUE;
}

CALL(cuStreamCreate, Stream **stream, u32) {
    ENTER;
    return streams.insert(*stream = new Stream{{}, 0, nullptr, new_streams_run_ahead}), SUCCESS;
}

CALL(cuStreamDestroy_v2, Stream *) { ENTER; return SUCCESS; }
CALL(cuStreamIsCapturing, Stream *stream, int *status) { ENTER; return *status = !!stream_of(stream)->capture, SUCCESS; }
CALL(cuEventCreate, Point **event, u32) { ENTER; return *event = new Point{}, SUCCESS; }
CALL(cuEventDestroy_v2, Point *event) { ENTER; return delete event, SUCCESS; }
CALL(cuEventSynchronize, Point *event) { ENTER; return waits++, reach(*event), SUCCESS; }

// Only an event that is marked as external means anything outside its graph.
CALL(cuEventRecordWithFlags, Point *event, Stream *stream, u32 is_external) {
    ENTER;
    if (is_external != !!stream_of(stream)->capture) return CAPTURING;
    return submit(stream, [event](Stream *own) { *event = end_of(own); });
}

CALL(cuStreamWaitEvent, Stream *stream, Point *event, u32 is_external) {
    ENTER;
    if (is_external != !!stream_of(stream)->capture) return CAPTURING;
    return submit(stream, [event](Stream *own) { own->queue.push_back({*event, {}}); });
}

CALL(cuStreamBeginCapture_v2, Stream *stream, int) { ENTER; return stream->capture = new Graph, SUCCESS; }
CALL(cuStreamEndCapture, Stream *stream, Graph **graph) { ENTER; return *graph = stream->capture, stream->capture = 0, SUCCESS; }
CALL(cuGraphInstantiateWithFlags, Graph **runnable, Graph *graph, u64) { ENTER; return *runnable = graph, SUCCESS; }

CALL(cuGraphLaunch, Graph *graph, Stream *stream) {
    ENTER;
    for (auto &action : *graph) submit(stream, action);
    return SUCCESS;
}
