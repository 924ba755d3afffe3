"""Three ranks train with DiLoCo, and rank 1 dies in the second round: `diloco_job.py FOLDER MOMENT`."""

import copy
import os
import signal
import sys
from pathlib import Path

import torch

import weightplane as wp

folder, moment = Path(sys.argv[1]), sys.argv[2]
group = wp.Group.from_env(timeout=120)
rank = group.rank


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))


def train(model, optimizer, rank, turn):
    for step in range(3):
        optimizer.zero_grad()
        batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(turn * 100 + step * 10 + rank))
        (model(batch) - batch[:, :1]).square().mean().backward()
        optimizer.step()


def in_one_process(turns):
    shared = network(0)
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
    for turn, ranks in enumerate(turns):
        models = [copy.deepcopy(shared) for _ in ranks]
        for each, model in zip(ranks, models, strict=True):
            train(model, torch.optim.SGD(model.parameters(), 0.05), each, turn)
        for name, tensor in shared.state_dict(keep_vars=True).items():
            mean = torch.stack([model.state_dict()[name].float() for model in models]).mean(0)
            if tensor.requires_grad:
                tensor.grad = tensor.detach() - mean
            else:
                tensor.copy_(mean)
        outer.step()
    return shared.state_dict()


def start(seed):
    model = network(seed)
    return model, wp.DiLoCo(model, torch.optim.SGD(model.parameters(), 0.05), every=3, group=group)


model, diloco = start(rank)
train(model, diloco, rank, 0)
store = wp.Checkpoints(folder / f"store{rank}")
store.save(1, {"model": model, "diloco": diloco})
model, diloco = start(9)
store.resume(into={"model": model, "diloco": diloco})

if rank == 1:
    # Just before the barrier, every rank has been sent all that it needs for the mean.
    call = "all_reduce" if moment == "before the sum" else "barrier"
    setattr(group, call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
for turn in (1, 2):
    train(model, diloco, rank, turn)
expected = in_one_process([(0, 1, 2), (0, 2) if moment == "before the sum" else (0, 1, 2), (0, 2)])
torch.testing.assert_close(model.state_dict(), expected)
assert diloco.group.parent_ranks == [0, 2]
wp.save(model, folder / f"{rank}.safetensors")


class Copying(torch.nn.Linear):
    def state_dict(self):
        return {name: each.clone() for name, each in super().state_dict().items()}


# A bias is unfrozen on the way. The survivors must agree from the start, and after each round.
group = diloco.group
for layer in (Copying(3, 1), torch.nn.Linear(3, 1)):
    layer.weight.data = torch.full((3, 2), rank + 1.0).T
    layer.bias = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    diloco = wp.DiLoCo(layer, torch.optim.SGD(layer.parameters(), 0.05), every=3, group=group)
    for turn in range(4):
        for tensor in layer.state_dict().values():
            assert torch.equal(*group.all_gather(tensor.contiguous()))
        layer.bias.requires_grad_(turn > 0)
        train(layer, diloco, rank, turn)
