"""The weights of a balanced model, under the names and shapes that the unbalanced one has."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._average import load_into
from .._errors import MismatchError
from ._balancer import Balancer
from ._torch_gradients import Exchange


def load_share(model: torch.nn.Module, share: Mapping[str, torch.Tensor], experts: Sequence[str]) -> None:
    """Fill all of `model` from one rank's `share`, but for the tensors named in `experts`."""
    if missing := [name for name in experts if name not in share]:
        raise MismatchError(f"the weights have no {missing[0]!r}; they must be named as the model's own are")
    own, given = (
        {name: each[name] for name in each if name not in experts} for each in (model.state_dict(), share)
    )
    load_into(own, given)


def pool(
    share: Mapping[str, torch.Tensor],
    path: str,
    stacked: Mapping[str, torch.Tensor],
    exchange: Exchange,
    ranks: int,
) -> dict[str, torch.Tensor]:
    """All experts of the module at `path`, whose own are `stacked`, from the runs that the ranks hold."""
    pooled, ones = {}, [1] * ranks
    for name, whole in stacked.items():
        run = share[f"{path}.{name}"].to(whole.device)
        counts = exchange(torch.full([ranks], len(run), device=run.device), ones, ones).tolist()
        if (sum(counts), *run.shape[1:]) != whole.shape or run.dtype != whole.dtype:
            raise MismatchError(
                f"{path}.{name} is {whole.dtype} {list(whole.shape)}, but the ranks hold {counts} experts of "
                f"{run.dtype} {list(run.shape[1:])}; load each rank's weights with ep={ranks}"
            )
        pooled[name] = exchange(torch.cat([run] * ranks), [len(run)] * ranks, counts)
        _check_differ(f"{path}.{name}", pooled[name].split(counts))  # type: ignore[no-untyped-call]
    return pooled


def _check_differ(name: str, runs: Sequence[torch.Tensor]) -> None:
    """A share does not say whose it is. Equal runs are harmless if their experts all are, too."""
    for rank, (before, own) in enumerate(itertools.pairwise(runs), 1):
        if len(own) and torch.equal(before, own) and not torch.equal(own, own[:1].expand_as(own)):
            raise MismatchError(
                f"ranks {rank - 1} and {rank} hold the same experts of {name}; each must load its own share"
            )


def keep_in_state(module: torch.nn.Module, host: Mapping[str, Any], balancer: Balancer, layer: int) -> None:
    """Put the `host` copy in the state of `module`. The slots differ by rank and by step, and stay out."""

    def whole(name: str) -> torch.Tensor:
        if isinstance(host[name], torch.Tensor):
            return host[name].detach()  # type: ignore[no-any-return]
        return torch.stack([torch.as_tensor(host[name][expert]) for expert in range(len(host[name]))])

    def save(_module: object, state: dict[str, Any], prefix: str, _metadata: object) -> None:
        state.update({prefix + name: whole(name) for name in host})

    def load(_module: object, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        nonlocal host
        _metadata, _strict, missing, _unexpected, errors = reports
        missing += [prefix + name for name in host if prefix + name not in state]
        given = {name: state.pop(prefix + name) for name in host if prefix + name in state}
        if not given:
            return
        new = {name: whole(name) for name in host}
        for name, tensor in given.items():
            if tensor.shape != new[name].shape:
                errors.append(
                    f"{prefix}{name} has the shape {list(new[name].shape)}, not {list(tensor.shape)}"
                )
            # Writing to a mapped copy would make it this rank's own.
            elif not torch.equal(tensor.to(new[name]), new[name]):
                new[name] = tensor.detach().to(new[name], copy=True)
        balancer.refresh({layer: new})
        host = new

    module.register_state_dict_post_hook(save)  # type: ignore[no-untyped-call]
    module.register_load_state_dict_pre_hook(load)  # type: ignore[no-untyped-call]
