"""Benchmarks of `patch`, on steps of real training, beside XOR + zstd-1."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from harness import ROOT, Bench, Sample, call, command, copy_and_sync
from models import llama, small_tensors

import weightplane as wp

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, TOKENS = 30, 64

Tensors = dict[str, torch.Tensor]


def trained(rate: float) -> tuple[Path, Path]:
    """The bf16 exports of SmolLM2 after steps 29 and 30 of Adam on f32 weights. They are made once."""
    old, new = (ROOT / f"target/pairs/{rate}-{step}.safetensors" for step in (STEPS - 1, STEPS))
    if new.exists():
        return old, new
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM)
    text = " ".join((ROOT / "LICENSE-APACHE").read_text().split())
    batches = torch.tensor(tokenizer(text).input_ids[: STEPS * TOKENS]).view(STEPS, 1, TOKENS)
    adam = torch.optim.Adam(model.parameters(), lr=rate, fused=True)
    for step, batch in enumerate(batches, 1):
        model(batch, labels=batch).loss.backward()
        adam.step()
        adam.zero_grad()
        if step >= STEPS - 1:
            export = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
            wp.save(export, new if step == STEPS else old, force=True)
    return old, new


class XorZstd:
    """The peer, at its best: pieces that stay in the cache, with buffers and contexts used again."""

    PIECE = 512 << 10

    def __init__(self, threads: int) -> None:
        self.threads, self.pool, self.local = threads, ThreadPoolExecutor(threads), threading.local()

    def pieces(self, tensors: Tensors) -> list[Any]:
        flat = (tensor.view(-1).view(torch.uint8).numpy() for tensor in tensors.values())
        return [each[at : at + self.PIECE] for each in flat for at in range(0, len(each), self.PIECE)]

    def tools(self) -> Any:
        if not hasattr(self.local, "buffer"):
            self.local.buffer = np.empty(self.PIECE, np.uint8)
            self.local.compress = zstandard.ZstdCompressor(level=1).compress
            self.local.decompress = zstandard.ZstdDecompressor().decompress
        return self.local

    def each(self, work: Callable[[Any, Any, Any], Any], first: list[Any], second: list[Any]) -> list[Any]:
        def share(start: int) -> list[Any]:
            tools, own = self.tools(), slice(start, None, self.threads)
            return [work(tools, *pair) for pair in zip(first[own], second[own], strict=True)]

        results: list[Any] = [None] * len(first)
        for start, done in enumerate(self.pool.map(share, range(self.threads))):
            results[start :: self.threads] = done
        return results

    def make(self, old: Tensors, new: Tensors) -> list[bytes]:
        return self.each(
            lambda tools, a, b: tools.compress(np.bitwise_xor(a, b, out=tools.buffer[: len(a)])),
            self.pieces(old),
            self.pieces(new),
        )

    def apply(self, tensors: Tensors, patch: list[bytes]) -> None:
        self.each(
            lambda tools, a, part: np.bitwise_xor(a, np.frombuffer(tools.decompress(part), np.uint8), out=a),
            self.pieces(tensors),
            patch,
        )


def from_base(replica: Tensors, old: Tensors, apply: Callable[[], object]) -> Sample:
    for name, tensor in replica.items():
        tensor.view(-1).view(torch.uint8).copy_(old[name].view(-1).view(torch.uint8))
    return call(apply)()


def compare(bench: Bench, what: str, old: Tensors, new: Tensors, threads: int) -> None:
    peer, replica = XorZstd(threads), {name: tensor.clone() for name, tensor in old.items()}
    ours, theirs = wp.patch.make(old, new), peer.make(old, new)
    if threads == 1:
        size, whole = sum(map(len, theirs)), sum(tensor.nbytes for tensor in new.values())
        print(
            f"| {what}: size | {len(ours):,} B, {len(ours) / whole:.4%} of the model | "
            f"| XOR + zstd-1 | {size:,} B | {len(ours) / size:.2f} |"
        )
    bench.compare(
        f"{what}: make, {threads} thread(s)",
        call(lambda: wp.patch.make(old, new, threads=threads)),
        {"XOR + zstd-1": call(lambda: peer.make(old, new))},
    )
    bench.compare(
        f"{what}: apply, {threads} thread(s)",
        partial(from_base, replica, old, lambda: wp.patch.apply(replica, ours, threads=threads)),
        {"XOR + zstd-1": partial(from_base, replica, old, lambda: peer.apply(replica, theirs))},
    )


def patches(bench: Bench) -> None:
    """The headline: one step of fine-tuning."""
    for rate in (1e-5, 1e-6):
        old, new = map(wp.load, trained(rate))
        changed = sum(int((old[name].view(torch.int16) != new[name].view(torch.int16)).sum()) for name in old)
        share = changed / sum(tensor.numel() for tensor in old.values())
        for threads in (1, 2):
            compare(bench, f"SmolLM2, lr {rate} ({share:.2%} changed)", old, new, threads)


def other_pairs() -> Iterator[tuple[str, Tensors, Tensors]]:
    torch.manual_seed(0)
    weights = {f"layers.{number}.weight": 0.02 * torch.randn(2048, 2048) for number in range(8)}
    nudges = {name: torch.randn_like(tensor) for name, tensor in weights.items()}

    def stepped(dtype: torch.dtype, size: float, scale: float = 1) -> Tensors:
        return {name: ((weights[name] + size * nudges[name]) * scale).to(dtype) for name in weights}

    for dtype, size, scale in [
        (torch.float32, 1e-6, 1),
        (torch.float16, 1e-7, 1),
        (torch.float8_e4m3fn, 1e-5, 1000),
        (torch.bfloat16, 1e-5, 1),
    ]:
        yield f"{dtype}, steps of {size}", stepped(dtype, 0, scale), stepped(dtype, size, scale)
    old = stepped(torch.bfloat16, 0)
    yield "nothing changed", old, stepped(torch.bfloat16, 0)
    noise = {name: torch.randint(-(2**15), 2**15, (2048, 2048), dtype=torch.int16) for name in old}
    yield "everything changed", old, {name: bits.view(torch.bfloat16) for name, bits in noise.items()}
    small = dict(list(small_tensors().items())[:20_000])
    old = {name: tensor.bfloat16() for name, tensor in small.items()}
    yield "20,000 small tensors", old, {name: (tensor + 2e-5).bfloat16() for name, tensor in small.items()}


def other_patches(bench: Bench) -> None:
    """Made-up steps, in other dtypes and at the extremes."""
    for what, old, new in other_pairs():
        compare(bench, what, old, new, 1)


def patch_files(bench: Bench) -> None:
    """File to file, for the memory that it takes."""
    large = [llama(bench.folder, min(bench.gigabytes, 1) + more) for more in (0, 0.001)]
    for what, (old, new) in {"SmolLM2, lr 1e-05": trained(1e-5), "everything changed": large}.items():
        patch, out = bench.folder / "step.patch", bench.outputs / "out"
        command("patch", "make", old, new, "-o", patch, "--force")()
        peers = {"cp + sync of the model": copy_and_sync(new, out)}
        few = Bench(bench.folder, min(bench.rounds, 2), bench.gigabytes)
        few.compare(f"`patch make`, {what}", command("patch", "make", old, new, "-o", out), peers, [old, new])
        few.compare(f"`patch apply`, {what}", command("patch", "apply", old, patch, "-o", out), peers, [old])


SUITES: list[Callable[[Bench], None]] = [patches, other_patches, patch_files]
