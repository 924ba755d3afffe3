"""A trainer fine-tunes SmolLM2-135M, and two replicas follow it. One is killed and started again.

Each replica reports a digest of its weights at every step that it reaches, which must be that of the
trainer's bf16 export. The trainer waits for those reports only so that every step is compared.

    python examples/follow_training.py [--store s3://bucket/run]
"""

import argparse
import hashlib
import multiprocessing
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import weightplane as wp

PATIENCE = 600


def digest(weights: Mapping[str, torch.Tensor]) -> str:
    sha = hashlib.sha256()
    for name in sorted(weights):
        sha.update(weights[name].detach().view(torch.uint8).numpy().data)
    return sha.hexdigest()


def serve(name: str, store: str, trainer: Connection) -> None:
    """A replica. It starts with random weights, and gets all others from the store."""
    torch.set_num_threads(1)
    build: Any = AutoModelForCausalLM.from_config
    model = build(AutoConfig.from_pretrained(name), dtype=torch.bfloat16)
    follower = wp.Checkpoints(store).follow(into=model)
    while not trainer.poll():
        if follower.poll() is None:
            time.sleep(0.05)
            continue
        with torch.no_grad():
            model(torch.arange(8)[None])
        trainer.send((follower.last, digest(dict(model.named_parameters()))))


class Replica:
    def __init__(self, model: str, store: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(model, store, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def check(self, name: str, step: int, expected: str) -> None:
        if not self.pipe.poll(PATIENCE):
            raise SystemExit(f"replica {name} did not reach step {step}")
        followed, found = self.pipe.recv()
        if (followed["step"], found) != (step, expected):
            raise SystemExit(f"replica {name} differs from the trainer at step {step}")
        how = f"{followed['patched']} tensors patched, {followed['read']} read"
        print(f"  replica {name} equals the trainer's export ({how})", flush=True)


def train(name: str, path: str, steps: int) -> None:
    # Three processes share this machine, and threads that wait for a core would slow them all.
    torch.set_num_threads(1)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adam = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
    # The bytes of this file stand in for a data set.
    with open(__file__, "rb") as file:
        tokens = torch.tensor(list(file.read()))
    store = wp.Checkpoints(path, patches=True, keep=3)
    replicas = {"A": Replica(name, path), "B": Replica(name, path)}
    for step in range(steps + 1):
        if step > 0:
            batch = tokens.roll(-64 * step)[None, :64]
            model(batch, labels=batch).loss.backward()
            adam.step()
            adam.zero_grad()
        export = {key: weight.detach().bfloat16() for key, weight in model.named_parameters()}
        saved = store.save(step, {"model": export})
        print(f"step {step}: a {saved['kind']} of {saved['bytes'] / 1e6:.2f} MB", flush=True)
        if step == steps // 3:
            replicas.pop("B").process.kill()
            print("  replica B was killed")
        elif step == 2 * steps // 3:
            replicas["B"] = Replica(name, path)
            print("  replica B was started again")
        expected = digest(export)
        for label, replica in replicas.items():
            replica.check(label, step, expected)
    for replica in replicas.values():
        replica.pipe.send("stop")
        replica.process.join(PATIENCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--store", help="a new folder or URL (default: a temporary folder)")
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train(args.model, args.store or folder, args.steps)
