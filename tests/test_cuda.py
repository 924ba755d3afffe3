"""One body for the CPU and for CUDA. Each compares its bits with what the CPU gives."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, llama_tensors

import weightplane as wp

ROOT = Path(__file__).parent.parent
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """On a GPU the test runs on a stream of its own, which the default one does not wait for."""
    if request.param == "cpu":
        yield "cpu"
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        yield "cuda"
    torch.cuda.synchronize()


def late(tensors, device):
    """Copies on `device`, matrices transposed in memory, that a queued kernel has yet to write."""
    ready = {name: tensor.to(device) for name, tensor in tensors.items()}
    blank = {
        name: each.new_zeros(each.t().shape).t() if each.ndim == 2 else each * 0
        for name, each in ready.items()
    }
    if device == "cuda":
        torch.cuda._sleep(200_000_000)
    return {name: blank[name].copy_(ready[name]) for name in tensors}


def assert_on(device, found, expected):
    assert {tensor.device.type for tensor in found.values()} == {device}
    assert_same({name: tensor.cpu() for name, tensor in found.items()}, expected)


def version(step):
    tensors = llama_tensors(layers=1, hidden=512, width=600)
    for tensor in tensors.values():
        tensor.view(torch.int16).view(-1)[3::101] += step
    return tensors


def test_save_and_load(device, tmp_path):
    wp.save(late(version(0), device), path := tmp_path / "model.safetensors")
    assert_on(device, wp.load(path, device=device), version(0))
    assert_on(device, wp.load(path, into=late(version(1), device)), version(0))


def test_a_replica_follows_saves_in_the_background(device, tmp_path):
    store, replica = wp.Checkpoints(tmp_path, patches=True), late(version(9), device)
    follower = store.follow(into={"model": replica})
    for step in range(3):
        pending = store.save_async(step, {"model": (state := late(version(step), device))})
        for tensor in state.values():
            tensor.zero_()
        pending.wait()
        follower.poll()
        assert_on(device, replica, version(step))


def test_an_embedding_and_its_optimizer_resume(device, tmp_path):
    def fresh():
        table = torch.nn.Embedding(50, 6, device=device)
        return table, torch.optim.Adagrad(table.parameters())

    (table, adagrad), store = fresh(), wp.Checkpoints(tmp_path)
    tracker, columns = wp.RowTracker(table), {"embedding": table.weight}
    store.save(0, {"users": tracker.table(columns), "optimizer": adagrad})
    table(torch.tensor([3, 40], device=device)).sum().backward()
    adagrad.step()
    store.save(1, {"users": tracker.update(columns), "optimizer": adagrad})
    again, resumed = fresh()
    store.resume(into={"users": wp.Table(None, {"embedding": again.weight}), "optimizer": resumed})
    assert torch.equal(again.weight, table.weight)
    assert torch.equal(resumed.state[again.weight]["sum"], adagrad.state[table.weight]["sum"])


def test_patches(device):
    new = version(1) | {"added": torch.arange(5.0)}
    patch = wp.patch.make(late(version(0), device), late(new, device))
    assert patch == wp.patch.make(version(0), new)
    wp.patch.apply(replica := late(version(0), device), patch)
    assert_on(device, replica, new)


def test_diffs_and_averages(device):
    clients = [version(0), version(3)]
    assert_on(device, wp.diff(*(late(each, device) for each in clients)), wp.diff(*clients))
    assert_on(device, wp.average(late(each, device) for each in clients), wp.average(clients))
    aggregator = wp.Aggregator()
    for each in clients:
        aggregator.add(late(each, device))
    assert_on(device, aggregator.result(), wp.average(clients))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the backend needs torch 2.16")
def test_the_backend(device):
    dist.init_process_group("weightplane", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sent, received = late(version(0), device), late(version(1), device)
        for name in sent:
            dist.all_gather([received[name]], sent[name], async_op=True).wait()
    finally:
        dist.destroy_process_group()
    assert_on(device, received, version(0))


class OneOfTwo(wp.Group):
    """Rank 1 of two ranks with the same tokens, as experts move only between ranks."""

    def __init__(self):
        self.rank, self.size = 1, 2

    def all_reduce(self, values):
        values *= 2


def serve(device, *, as_graph=False):
    """For each step, the routed picks and the slots as the pass saw them."""
    experts = torch.arange(6.0).view(6, 1, 1).expand(6, 40, 300).contiguous()
    slots, picks = (
        torch.zeros(5, 40, 320, device=device)[..., :300],
        torch.zeros(700, 2, device=device).long(),
    )
    balancer = wp.experts.Balancer(layers=1, experts=6, slots=10, decay=0.3, group=OneOfTwo())
    balancer.register(0, "w", slots=slots, experts=experts.pin_memory() if device == "cuda" else experts)
    balancer.start()

    def forward():
        with balancer.layer(0):
            return balancer.route(0, picks), slots.clone()

    if as_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = forward()
    seen = {}
    for step in range(12):
        ids = torch.arange(1400).view(700, 2)
        picks.copy_(torch.where(ids % 3 > 0, step // 3, ids // 3 % 7))
        with balancer.iteration():
            graph.replay() if as_graph else (outputs := forward())
        seen |= {f"routed {step}": outputs[0].clone(), f"slots {step}": outputs[1].clone()}
    assert balancer.bytes_copied > 0
    balancer.close()
    return seen


def test_experts_move_under_a_pass(device):
    assert_on(device, serve(device), serve("cpu"))


@needs_gpu
def test_experts_move_under_a_graph():
    assert_on("cuda", serve("cuda", as_graph=True), serve("cpu"))


@needs_gpu
def test_checkpoints_and_the_balancer_under_nccl(tmp_path):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wp.Checkpoints(tmp_path).save(0, late(version(0), "cuda"))
        assert_on("cuda", wp.Checkpoints(tmp_path).load(into=late(version(1), "cuda")), version(0))
        with wp.experts.Balancer(layers=1, experts=2, slots=2, updates_per_iteration=0) as balancer:
            balancer.start()
            with balancer.iteration(), balancer.layer(0):
                assert balancer.route(0, torch.tensor([1, 0, 1], device="cuda")).tolist() == [1, 0, 1]
            assert balancer.loads.tolist() == [[1, 2]]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "cuda:99"}, wp.UnsupportedError, r"cannot use cuda:99: torch finds \w+ GPUs"),
        ({"device": "gpu"}, wp.UsageError, "use cpu, cuda or cuda:N"),
        ({"device": "meta"}, wp.UnsupportedError, "only cpu and cuda"),
        ({"device": "cuda", "framework": "numpy"}, wp.UnsupportedError, "NumPy arrays cannot be on cuda"),
    ],
)
def test_a_device_that_cannot_be_used_is_named(model, settings, error, message):
    with pytest.raises(error, match=message):
        wp.load(model, **settings)


def test_the_kernels_compile_to_the_ptx_that_is_embedded():
    pytest.importorskip("nvidia.cuda_nvrtc", reason="scripts/setup installs the compiler")
    subprocess.run([sys.executable, ROOT / "scripts/kernels", "--check"], check=True)


@pytest.mark.skipif(HAS_GPU, reason="the other tests run on the real driver")
def test_cuda_tensors_come_through_dlpack_on_a_simulated_driver(tmp_path):
    subprocess.run(
        [ROOT / "crates/weightplane/tests/cuda/simulator/build", tmp_path / "libcuda.so"], check=True
    )
    subprocess.run([sys.executable, ROOT / "tests/simulated_gpu.py", tmp_path], check=True)
