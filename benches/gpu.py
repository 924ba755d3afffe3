"""Loads, saves, patches and expert swaps in CUDA memory, beside torch and the speed of the link."""

import itertools
import sys
from collections.abc import Callable

import torch
import torch.distributed.checkpoint as dcp
from harness import Bench, Sample, Work, call
from safetensors.torch import load_file, save_file

import weightplane as wp

Tensors = dict[str, torch.Tensor]


def on_gpu(function: Callable[[], object]) -> Work:
    """Timed until the GPU has done what it queued."""

    def run() -> object:
        result = function()
        torch.cuda.synchronize()
        return result

    return call(run)


def gpu(bench: Bench) -> None:
    if not torch.cuda.is_available():
        print("gpu: skipped, as there is no GPU", file=sys.stderr)
        return
    print(f"gpu: {torch.cuda.get_device_name()}", file=sys.stderr)
    count = round(max(bench.gigabytes, 4) * 1e9 / (2 * 4096 * 8192))
    state = {
        f"w{index}": torch.randn(4096, 8192, device="cuda").mul(0.02).bfloat16() for index in range(count)
    }
    transfers(bench, state)
    experts(bench)
    patches(bench, state)


def transfers(bench: Bench, state: Tensors) -> None:
    pinned = {name: tensor.cpu().pin_memory() for name, tensor in state.items()}
    upload = on_gpu(lambda: [state[name].copy_(pinned[name], non_blocking=True) for name in state])
    download = on_gpu(lambda: [pinned[name].copy_(state[name], non_blocking=True) for name in state])
    save_file(pinned, path := bench.folder / "gpu.safetensors")
    peers = {"safetensors": on_gpu(lambda: load_file(path, device="cuda")), "one pinned copy": upload}
    bench.compare('`wp.load(device="cuda")`', on_gpu(lambda: wp.load(path, device="cuda")), peers, [path])

    store, steps = wp.Checkpoints(bench.folder / "gpu-store", keep=1), itertools.count()
    waits: list[Callable[[], object]] = []

    def stall(start: Callable[[], Callable[[], object]]) -> Work:
        def run() -> Sample:
            sample = call(lambda: waits.append(start()))()
            waits.pop()()
            return sample

        return run

    ours = stall(lambda: store.save_async(next(steps), state).wait)
    theirs = stall(lambda: dcp.async_save(state, checkpoint_id=bench.outputs / "dcp").result)  # type: ignore[attr-defined,union-attr]
    bench.compare("`store.save_async` stall from a GPU", ours, {"DCP": theirs, "one pinned copy": download})


def patches(bench: Bench, old: Tensors) -> None:
    import zstandard

    bits = {name: tensor.view(torch.int16).view(-1) for name, tensor in old.items()}
    stepped = {name: each + (torch.rand(len(each), device="cuda") < 0.01) for name, each in bits.items()}
    new = {name: each.view(torch.bfloat16).view(old[name].shape) for name, each in stepped.items()}
    compressor, decompressor = zstandard.ZstdCompressor(1, threads=-1), zstandard.ZstdDecompressor()

    def make() -> dict[str, list[bytes]]:
        coded = {}
        for name, before in bits.items():
            places = (before != stepped[name]).nonzero()[:, 0]
            parts = places.diff(prepend=places.new_zeros(1)).int(), before[places] ^ stepped[name][places]
            coded[name] = [compressor.compress(part.cpu().numpy().tobytes()) for part in parts]
        return coded

    def apply(coded: dict[str, list[bytes]]) -> None:
        for name, parts in coded.items():
            gaps, flips = (
                torch.frombuffer(bytearray(decompressor.decompress(part)), dtype=dtype).cuda()
                for part, dtype in zip(parts, (torch.int32, torch.int16), strict=True)
            )
            bits[name][gaps.cumsum(0)] ^= flips

    peer = "torch + XOR + zstd-1"
    bench.compare(
        "Make a patch of 1% on a GPU", on_gpu(lambda: wp.patch.make(old, new)), {peer: on_gpu(make)}
    )
    patches, coded = [wp.patch.make(old, new), wp.patch.make(new, old)], make()
    ours = on_gpu(lambda: [wp.patch.apply(old, patch) for patch in patches])  # type: ignore[func-returns-value]
    bench.compare("Apply it and its reverse", ours, {peer: on_gpu(lambda: [apply(coded) for _ in patches])})  # type: ignore[func-returns-value]


def experts(bench: Bench) -> None:
    host = torch.randn(64, 2048, 4096).bfloat16().pin_memory()
    slots = host.new_empty(72, 2048, 4096, device="cuda")
    balancer = wp.experts.Balancer(layers=1, experts=64, slots=72)
    balancer.register(0, "w", slots=slots, experts=host)
    balancer.start()
    copy = on_gpu(lambda: [slot.copy_(host[at % 64], non_blocking=True) for at, slot in enumerate(slots)])
    bench.compare("Rewrite 72 slots of 17 MB on a GPU", on_gpu(balancer.refresh), {"one pinned copy": copy})
    table = balancer.table(0)
    counts, starts, replicas = (each.cuda() for each in (table.counts, table.starts, table.slots))
    totals = torch.zeros(64, dtype=torch.int64, device="cuda")

    def route(tokens: int) -> None:
        picks = torch.randint(64, (tokens, 8), device="cuda")
        turns = torch.arange(picks.numel(), device="cuda").view_as(picks)

        def eager() -> torch.Tensor:
            totals.scatter_add_(0, picks.flatten(), torch.ones_like(picks.flatten()))
            slots: torch.Tensor = replicas[starts[picks] + turns % counts[picks]]
            return slots

        ours = on_gpu(lambda: [balancer.route(0, picks) for _ in range(1000)])
        peers = {"eager torch": on_gpu(lambda: [eager() for _ in range(1000)])}
        bench.compare(f"Count and route {tokens} tokens on a GPU, 1000 times", ours, peers)

    with balancer, balancer.iteration(), balancer.layer(0):
        route(256)
        route(8192)
