"""torch.distributed's calls, in the terms of a native group."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as Base

from .. import _membership
from .._errors import GroupError, UnsupportedError, UsageError
from .._torch import _fault
from ._work import Message, Work

if TYPE_CHECKING:
    from .._native_group import Group

_KINDS: Any = dist.ReduceOp.RedOpType
_OPS = {
    _KINDS.SUM.value: "sum",
    _KINDS.AVG.value: "mean",
    _KINDS.PRODUCT.value: "product",
    _KINDS.MIN.value: "min",
    _KINDS.MAX.value: "max",
    _KINDS.BAND.value: "and",
    _KINDS.BOR.value: "or",
    _KINDS.BXOR.value: "xor",
}
_NOT_SET = timedelta()
_Tensors = Sequence[Tensor]


def _plain(tensors: _Tensors) -> list[Tensor]:
    plain = []
    for tensor in tensors:
        if fault := _fault(tensor):
            raise UnsupportedError(f"cannot use the tensor: {fault}")
        plain.append(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return plain


class Backend(Base):
    """One process group. Each method is named and called as torch has it."""

    def __init__(self, group: "Group", store: Any, timeout: timedelta) -> None:
        self._rank, self._size, _, _ = group.place()
        super().__init__(self._rank, self._size)
        self._group, self._store, self._timeout = group, store, timeout.total_seconds()
        self._monitored = itertools.count()

    def getBackendName(self) -> str:
        return "weightplane"

    def _run(
        self,
        name: str,
        calls: Iterable[tuple[_Tensors, _Tensors]],
        opts: Any,
        op: str = "sum",
        detail: object = 0,
    ) -> Work | None:
        """Make a call for each pair of inputs and outputs."""
        timeout = given.total_seconds() if (given := opts.timeout) > _NOT_SET else self._timeout
        parts, background = [], opts.asyncOp
        result: list[Tensor] = []
        for inputs, outputs in calls:
            try:
                lent = _plain(inputs), _plain(outputs)
            except Exception:
                self._group.skip()
                raise
            result += outputs
            if part := self._group.call(name, *lent, op, detail, timeout, background):
                parts.append(part)
        # torch takes None for a call that has ended, and making a `Work` would slow a small one by half.
        return Work(parts, result) if background else None

    def _reduce(
        self, name: str, calls: Iterable[tuple[_Tensors, _Tensors]], opts: Any, root: int = 0
    ) -> Work | None:
        op = opts.reduceOp
        if known := _OPS.get(op.op.value):
            return self._run(name, calls, opts, known, root)
        # What is left is a sum of tensors that each rank scales first.
        with torch.no_grad():
            scaled = [
                ([each * op.factor for each in inputs], outputs)
                if inputs
                else ((), [each.mul_(op.factor) for each in outputs])
                if name != "reduce" or root == self._rank
                else ((), [each * op.factor for each in outputs])
                for inputs, outputs in calls
            ]
        return self._run(name, scaled, opts, "sum", root)

    def allreduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        if tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._reduce("all_reduce", [((), tensors)], opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work | None:
        return self._reduce("all_reduce", [((), [tensor]) for tensor in tensors], opts)

    @torch.no_grad()
    def allreduce_sparse(self, tensors: _Tensors, opts: Any) -> Work | None:
        """Collect all ranks' entries, and let torch add those with one index."""
        if len(tensors) != 1 or opts.reduceOp.op != _KINDS.SUM:
            self._group.skip()
            raise UsageError("a sparse tensor can only be summed, and one at a time")
        own = tensors[0].coalesce()
        indices, values = own.indices().t().contiguous(), own.values()
        sizes = torch.empty(self._size, 2 + own.dim(), dtype=torch.int64)
        self._gather_now(torch.tensor([len(values), own.sparse_dim(), *own.shape]), [sizes])
        if (sizes[:, 1:] != sizes[0, 1:]).any():
            raise UsageError(f"ranks disagree on the shape of a sparse tensor: {sizes[:, 2:].tolist()}")
        counts, gathered = sizes[:, 0].tolist(), []
        for part in (indices, values):
            gathered.append(part.new_empty(sum(counts), *part.shape[1:]))
            self._gather_now(part, gathered[-1].split_with_sizes(counts))
        total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], own.shape, check_invariants=False)
        return Work((), [tensors[0].copy_(total.coalesce())])

    def _gather_now(self, own: Tensor, outputs: _Tensors) -> None:
        self._group.call("all_gather", _plain([own]), _plain(outputs), "sum", 0, self._timeout, False)

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work | None:
        return self._run("broadcast", [((), tensors)], opts, detail=opts.rootRank)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work | None:
        return self._reduce("reduce", [((), tensors)], opts, opts.rootRank)

    def allgather(self, output_lists: Sequence[_Tensors], inputs: _Tensors, opts: Any) -> Work | None:
        return self._run("all_gather", zip(_singly(inputs), output_lists, strict=True), opts)

    def allgather_coalesced(
        self, lists_by_rank: Sequence[_Tensors], inputs: _Tensors, opts: Any
    ) -> Work | None:
        return self.allgather(list(zip(*lists_by_rank, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any) -> Work | None:
        return self._run("all_gather", [([own], [output])], opts)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work | None:
        return self.allgather(_singly(outputs), inputs, opts)

    def reduce_scatter(self, outputs: _Tensors, input_lists: Sequence[_Tensors], opts: Any) -> Work | None:
        return self._reduce("reduce_scatter", zip(input_lists, _singly(outputs), strict=True), opts)

    def reduce_scatter_single(self, output: Tensor, parts: Tensor, opts: Any) -> Work | None:
        return self._reduce("reduce_scatter", [([parts], [output])], opts)

    def reduce_scatter_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work | None:
        return self.reduce_scatter(outputs, _singly(inputs), opts)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work | None:
        return self._run("all_to_all", [(inputs, outputs)], opts, detail=([], []))

    def all_to_all_single(
        self, output: Tensor, parts: Tensor, output_rows: list[int], input_rows: list[int], opts: Any
    ) -> Work | None:
        return self._run("all_to_all", [([parts], [output])], opts, detail=(input_rows, output_rows))

    def gather(self, output_lists: Sequence[_Tensors], inputs: _Tensors, opts: Any) -> Work | None:
        outputs = output_lists[0] if output_lists else ()
        return self._run("gather", [(inputs, outputs)], opts, detail=opts.rootRank)

    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> Work | None:
        return self.gather([[output]] if opts.rootRank == self._rank else [], [own], opts)

    def scatter(self, outputs: _Tensors, input_lists: Sequence[_Tensors], opts: Any) -> Work | None:
        inputs = input_lists[0] if input_lists else ()
        return self._run("scatter", [(inputs, outputs)], opts, detail=opts.rootRank)

    def barrier(self, opts: Any) -> Work | None:
        return self._run("barrier", [((), ())], opts)

    def _message(self, is_send: bool, tensors: _Tensors, peer: int | None, tag: int) -> Work:
        sent = (
            self._group.message(is_send, each, (peer, tag), self._timeout, True) for each in _plain(tensors)
        )
        return Message([part for part, _ in sent if part], list(tensors))

    def send(self, tensors: _Tensors, to: int, tag: int) -> Work:
        return self._message(True, tensors, to, tag)

    def recv(self, tensors: _Tensors, source: int, tag: int) -> Work:
        return self._message(False, tensors, source, tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        return self._message(False, tensors, None, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Rank 0 hears from every rank and answers, so it can name the late ones in torch's usual words."""
        limit = opts.timeout.total_seconds() if opts.timeout >= _NOT_SET else self._timeout
        # Users' tags have 32 bits.
        deadline, tag = time.monotonic() + limit, 2**32 + next(self._monitored)
        token = [torch.zeros(1, dtype=torch.uint8)]
        if self._rank != 0:
            try:
                self.send(token, 0, tag).wait()
                self.recv(token, 0, tag).wait()
            except GroupError as error:
                raise GroupError(
                    f"Rank {self._rank} successfully reached monitoredBarrier, but received errors while "
                    f"waiting for send/recv from rank 0: {error}"
                ) from error
            return
        if not limit:
            raise GroupError("Rank 0 timed out in monitoredBarrier after 0 ms")
        late = []
        for rank, work in [(rank, self.recv([token[0].clone()], rank, tag)) for rank in range(1, self._size)]:
            with contextlib.suppress(GroupError):
                if work.wait(timedelta(seconds=max(deadline - time.monotonic(), 1e-3))):
                    continue
            late.append(rank)
        if late:
            self._group.abort()
            who = f"Ranks {', '.join(map(str, late))}" if wait_all_ranks else f"Rank {late[0]}"
            raise GroupError(f"{who} failed to pass monitoredBarrier in {limit * 1000:.0f} ms")
        for rank in range(1, self._size):
            self.send(token, rank, tag).wait()

    @property
    def supports_shrinking(self) -> bool:
        return True

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        """For `dist.shrink_group`. The excluded ranks must have gone, or leave now."""
        group = _membership.keep(self._group.shrink())
        expected = [rank for rank in range(self._size) if rank not in ranks_to_exclude]
        if (survivors := group.place()[3]) != expected:
            raise GroupError(f"the surviving ranks are {survivors}, and not {expected}")
        return Backend(group, self._store, timedelta(seconds=self._timeout))

    def _get_sequence_number_for_group(self) -> int:
        return self._group.completed()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._group.abort()
        self._group.close()

    def shutdown(self) -> None:
        self._group.close()


def _singly(tensors: _Tensors) -> list[list[Tensor]]:
    return [[tensor] for tensor in tensors]
