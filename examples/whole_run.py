"""One run through everything, with a rank killed on the way.

    torchrun --nproc-per-node 4 --max-restarts 1 examples/whole_run.py NEW_FOLDER

Three ranks train a small mixture of experts, and a table with a row for each user. The fourth process
is a replica. One rank is killed, torchrun starts the job again, and two ranks finish it. The replica
then exports the model, and compares it with an unbroken run in plain torch.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import weightplane as wp
from weightplane.experts.torch import balance

STEPS, SAVE_EVERY, KILLED_AT, BATCH, WIDTH = 30, 5, 18, 48, 32
USERS = torch.arange(2000) * 1_000_003 - 2**30
GptOss: Any = transformers.GptOssForCausalLM


def new_model() -> Any:
    config = transformers.AutoConfig.for_model(
        "gpt_oss", vocab_size=64, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=2, head_dim=8,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=8, num_experts_per_tok=2,
        initializer_range=0.2, experts_implementation="eager",
    )  # fmt: skip
    # In f32, rounding could send a token to another expert, and the two runs would drift apart.
    return GptOss(config).double()


def new_table(keys: torch.Tensor) -> wp.Table:
    return wp.Table(keys.clone(), {"embedding": torch.zeros(len(keys), WIDTH, dtype=torch.float64)})


def new_optimizer(model: Any) -> torch.optim.Optimizer:
    dense = [each for name, each in model.named_parameters() if ".experts." not in name]
    return torch.optim.SGD(dense, lr=0.2, momentum=0.9)


def backward(model: Any, users: wp.Table, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Learn from the samples whose users are in this table. Returns their keys, and their loss."""
    random = torch.Generator().manual_seed(step)
    keys = USERS[torch.randint(len(USERS), [BATCH], generator=random)]
    tokens = (torch.randint(64, [BATCH, 1], generator=random) + torch.arange(9)) % 64
    is_ours = torch.isin(keys, users.keys)
    keys, tokens = keys[is_ours], tokens[is_ours]

    rows = torch.searchsorted(users.keys, keys)
    taste = users.columns["embedding"][rows].requires_grad_()
    logits = model(inputs_embeds=model.get_input_embeddings()(tokens[:, :-1]) + taste[:, None]).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="sum") / (8 * BATCH)
    model.zero_grad()
    torch.autograd.backward(loss)
    assert taste.grad is not None
    users.columns["embedding"].index_add_(0, rows, -taste.grad)
    return keys, loss.detach()


def train(folder: Path, rank: int, world: int, is_restart: bool) -> None:
    dist.init_process_group("weightplane", rank=rank, world_size=world)
    model = new_model()
    if rank == 0 and not is_restart:
        model.save_pretrained(folder / "initial")
        wp.split(folder / "initial", folder / "bundles", ep=world)
    dist.barrier()

    # Each rank has its share of the experts and of the users. Bundles can be read in any layout.
    share = wp.load(folder / "bundles", ep=world, rank=rank)
    balancer = balance(model, slots=12, weights=share, decay=0.5)
    optimizer, users, tracker = new_optimizer(model), new_table(USERS[USERS % world == rank]), wp.RowTracker()

    store = wp.Checkpoints(folder / "store", patches=True)
    state = {"model": model, "optimizer": optimizer}
    start = store.resume(into=state | {"users": users})
    if start is None:
        store.save_async(0, state | {"users": users}, files=folder / "initial")
    elif rank == 0:
        print(f"resumed from step {start} on {world} ranks")

    for step in range((start or 0) + 1, STEPS + 1):
        if (step, rank) == (KILLED_AT, 2):
            print(f"step {step}: killing rank {rank}")
            os.kill(os.getpid(), signal.SIGKILL)
        keys, loss = backward(model, users, step)
        for tensor in [loss, *(each.grad for each in model.parameters())]:
            dist.all_reduce(tensor)
        optimizer.step()
        tracker.touch(keys)
        if step % SAVE_EVERY == 0:
            changes = tracker.update(users.columns, lambda keys: torch.searchsorted(users.keys, keys))
            saving = store.save_async(step, state | {"users": changes}, files=folder / "initial")
            if rank == 0:
                print(f"step {step}: loss {loss:.3f} on {world} ranks, {balancer.copies} experts moved")
    saving.wait()
    dist.destroy_process_group()


def follow(folder: Path) -> None:
    replica, users = new_model(), new_table(torch.zeros_like(USERS))
    follower = wp.Checkpoints(folder / "store").follow(into={"model": replica, "users": users})
    step = -1
    while step < STEPS:
        step = follower.wait(step + 1)
        print(f"  the replica has step {step}")

    wp.convert(f"{folder}/store@latest", folder / "exported")
    exported = GptOss.from_pretrained(folder / "exported")
    torch.testing.assert_close(exported.state_dict(), replica.state_dict(), rtol=0, atol=0)
    print("the exported folder loads, and equals the replica")

    model, table = new_model(), new_table(USERS)
    wp.load(folder / "initial", into=model)
    optimizer = new_optimizer(model)
    for step in range(1, STEPS + 1):
        backward(model, table, step)
        optimizer.step()
    found, expected = exported.state_dict() | users.columns, model.state_dict() | table.columns
    torch.testing.assert_close(found, expected)
    error = max(float((found[name] - expected[name]).abs().max()) for name in expected)
    print(f"an unbroken run ends the same, within {error:.0e}")


if __name__ == "__main__":
    if len(sys.argv) != 2 or os.environ.get("WORLD_SIZE") != "4":
        sys.exit(__doc__)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    torch.manual_seed(rank)
    # The killed rank stays away, as if its machine were lost.
    world = 2 if is_restart else 3
    if rank == 3:
        follow(folder)
    elif rank < world:
        try:
            train(folder, rank, world, is_restart)
        except wp.GroupError as error:
            sys.exit(f"rank {rank} stops: {error}")
