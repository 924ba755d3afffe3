"""A balanced model that is loaded from shares, trained, saved and restored."""

import pytest
import torch
import torch.distributed as dist
from experts_jobs import tiny
from experts_ranks import on_ranks
from helpers import assert_same
from launch import run_ranks

import weightplane as wp
from weightplane.experts._torch_weights import pool
from weightplane.experts.torch import balance

EAGER = {"slots": 10, "updates_per_iteration": 3, "decay": 0.5, "noise": 0}
PROMPT = torch.arange(10, 30)[None]


def new_model(seed=None):
    model = tiny("gpt_oss", num_local_experts=7, head_dim=8, experts_implementation="eager").double()
    if seed is not None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.data.normal_(std=0.2)
    return model


def dense(model):
    return {
        name.removeprefix("module."): each
        for name, each in model.named_parameters()
        if ".experts." not in name
    }


def gradients(model, rank):
    """Of six steps, each with two forward passes before its backward pass. No weight changes."""
    optimizer, found = torch.optim.SGD(dense(model.train()).values(), lr=0), []
    for step in range(6):
        # A single token leaves some ranks with nothing to compute.
        batches = [torch.arange(length)[None] + 30 * step + 7 * rank for length in (1, 12)]
        optimizer.zero_grad()
        sum(model(batch).logits.square().mean() for batch in batches).backward()
        found.append({name: each.grad for name, each in dense(model).items()})
        optimizer.step()
    return found


def test_gradients_are_those_of_the_unbalanced_model_while_experts_move():
    assert run_ranks(2, __file__) == [0, 0]


def test_a_backward_pass_after_experts_moved_is_refused():
    models = [new_model() for _ in range(2)]

    def job(group):
        with balance(models[group.rank], group=group, **EAGER) as balancer:
            loss = models[group.rank](PROMPT).logits.sum()
            models[group.rank](PROMPT)
            assert balancer.copies > 0
            with pytest.raises(wp.UsageError, match=r"have moved since the forward pass.*model.train"):
                loss.backward()

    for rank in on_ranks(2, job):
        rank.result()


def test_activation_checkpointing_is_refused():
    model = new_model().train()
    model.activation_checkpointing_enable()
    with balance(model, slots=8), pytest.raises(wp.UsageError, match="no iteration has begun"):
        model(PROMPT).logits.sum().backward()


def exchanger(group):
    return lambda rows, sent, received: group.all_to_all(rows, send_rows=sent, receive_rows=received)


def test_ranks_pool_uneven_shares(tmp_path):
    whole, models = new_model(), [new_model(seed) for seed in range(2)]
    whole.save_pretrained(tmp_path)

    def job(group):
        model = models[group.rank]
        with pytest.raises(wp.MismatchError, match=r"the ranks hold \[7, 7\] experts.*ep=2"):
            balance(model, weights=wp.load(tmp_path), group=group, **EAGER)
        own = wp.load(tmp_path, ep=2, rank=group.rank)
        with pytest.raises(wp.MismatchError, match="ranks 0 and 1 hold the same experts"):
            pool({"x.w": torch.arange(2.0)}, "x", {"w": torch.empty(4)}, exchanger(group), 2)
        with balance(model, weights=own, group=group, **EAGER):
            assert_same(model.state_dict(), whole.state_dict())
            torch.testing.assert_close(model(PROMPT).logits, whole(PROMPT).logits)

    for rank in on_ranks(2, job):
        rank.result()


def test_weights_under_other_names_are_refused():
    model = new_model()
    renamed = {name.replace("experts", "others"): each for name, each in model.state_dict().items()}
    with pytest.raises(wp.MismatchError, match=r"no 'model.layers.0.mlp.experts.gate_up_proj'"):
        balance(model, slots=8, weights=renamed)
    with pytest.raises(wp.UsageError, match="give one of them"):
        balance(model, slots=8, weights=renamed, host=lambda path: {})


@pytest.mark.parametrize("as_lists", [False, True])
def test_a_checkpoint_fits_balanced_and_unbalanced_models_alike(tmp_path, as_lists):
    saved, model, store = new_model(1), new_model(2), wp.Checkpoints(tmp_path)
    store.save(1, {"model": saved})

    def lists(path):
        return {name: list(each.detach()) for name, each in model.get_submodule(path).named_parameters()}

    with balance(model, slots=9, host=lists if as_lists else None):
        store.resume(into={"model": model})
        torch.testing.assert_close(model(PROMPT).logits, saved(PROMPT).logits)
        store.save(2, {"model": model})
        assert_same(store.load(into={"model": new_model(3)})["model"].state_dict(), saved.state_dict())

        other = new_model(4)
        model.load_state_dict(other.state_dict())
        torch.testing.assert_close(model(PROMPT).logits, other(PROMPT).logits)
        with pytest.raises(RuntimeError, match=r"Missing key.*experts.down_proj"):
            model.load_state_dict(dense(other))


@pytest.mark.parametrize("how", ["load", "load_into", "patch"])
def test_weights_that_are_filled_in_place_reach_the_slots(tmp_path, how):
    model, new = new_model(1), new_model(2)
    wp.save(new, path := tmp_path / "new.safetensors")
    patch = wp.patch.make(model, new)
    with balance(model, slots=9):
        if how == "load":
            wp.load(path, into=model)
        elif how == "load_into":
            wp.load_into(model, path)
        else:
            wp.patch.apply(model, patch)
        torch.testing.assert_close(model(PROMPT).logits, new(PROMPT).logits)


if __name__ == "__main__":
    dist.init_process_group("weightplane")
    rank, model, plain = dist.get_rank(), new_model(), new_model()
    # DDP averages the gradients, and must leave each rank its own slots.
    expected = [
        {name: (first[name] + second[name]) / 2 for name in first}
        for first, second in zip(gradients(plain, 0), gradients(plain, 1), strict=True)
    ]
    with balance(model, **EAGER) as balancer:
        torch.testing.assert_close(
            gradients(torch.nn.parallel.DistributedDataParallel(model), rank), expected
        )
        assert balancer.copies > 0
    dist.destroy_process_group()
