"""Collectives on torch tensors and NumPy arrays."""

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypedDict, Unpack

from . import _membership, _native, _ranks
from ._errors import UsageError
from ._memory import _lend

if TYPE_CHECKING:
    from . import _native_group

Op: TypeAlias = Literal["sum", "mean", "product", "min", "max", "and", "or", "xor"]
Algorithm: TypeAlias = Literal["auto", "direct", "ring", "tree"]


class Settings(TypedDict, total=False):
    """Each overrides a variable of the environment; see docs/collectives.md. Times are in seconds."""

    timeout: float
    silence: float
    algorithm: Algorithm
    transport: Literal["auto", "tcp"]
    secret: str
    interface: str
    hosts: list[str]


class Work:
    """A call in the background. Leave its tensors alone until `wait` has returned."""

    def __init__(self, native: "_native_group.Work", result: object, *, is_receive: bool = False) -> None:
        self._native, self._result, self._is_receive = native, result, is_receive

    def done(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._native.is_done()

    def wait(self, timeout: float | None = None) -> Any:
        """Return or raise what the call would have. After a `TimeoutError` the call goes on."""
        if (peer := self._native.wait(timeout)) is None:
            raise TimeoutError(f"the call has not ended within {timeout} s")
        return peer if self._is_receive else self._result


class Group:
    """Ranks that make the same calls in the same order.

    Each call returns the tensor that it filled, or with `async_op=True` a `Work`. Where a call has a part
    for each rank, give a list of tensors, or one tensor to cut along its first axis.
    """

    def __init__(self, native: "_native_group.Group") -> None:
        self._native = _membership.keep(native)
        #: `hosts` lists the ranks of each host in ring order. `parent_ranks` gives each rank's number in
        #: the group that this one was made from.
        self.rank, self.size, self.hosts, self.parent_ranks = native.place()

    @classmethod
    def from_env(cls, **settings: Unpack[Settings]) -> Self:
        """Join the job that torchrun, mpirun or Slurm started."""
        return cls(_native.group.Group.from_env(settings))

    @classmethod
    def from_torch(cls, group: object = None, **settings: Unpack[Settings]) -> Self:
        """Join the ranks of a torch process group of any backend, through torch's store."""
        if not _ranks._distributed():
            raise UsageError("torch.distributed is not up; call init_process_group, or use Group.from_env")
        return cls(_membership.through(_ranks.next_board(group, settings.get("timeout", 1800)), {**settings}))

    @property
    def completed(self) -> int:
        """The number of collectives that have completed. After `shrink`, those that did on all survivors."""
        return self._native.completed()

    @property
    def lost(self) -> list[int]:
        """The ranks known to have died, frozen or been cut off."""
        return self._native.lost()

    @property
    def algorithm(self) -> str:
        """Can be set between calls, to the same on all ranks."""
        return self._native.algorithm()

    @algorithm.setter
    def algorithm(self, name: Algorithm) -> None:
        self._native.set_algorithm(name)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Return once every rank has called it."""
        return self._call("barrier", None, None, async_op)

    def all_reduce(self, tensor: Any, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Combine the tensors of all ranks, in place on each."""
        return self._call("all_reduce", None, tensor, async_op, op)

    def reduce(self, tensor: Any, root: int = 0, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Combine the tensors of all ranks into that of `root`."""
        return self._call("reduce", None, tensor, async_op, op, root)

    def broadcast(self, tensor: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Copy the tensor of `root` over those of the others."""
        return self._call("broadcast", None, tensor, async_op, detail=root)

    def broadcast_bytes(self, data: bytes | None, root: int = 0) -> bytes:
        """Return the `data` of `root`, whose length the others need not know."""
        if self.rank != root:
            return self._native.broadcast_bytes(b"", root)
        if not isinstance(data, bytes | bytearray | memoryview):
            self._native.skip()
            raise UsageError(f"the root must give bytes, and gave a {type(data).__name__}")
        return self._native.broadcast_bytes(bytes(data), root)

    def all_gather(self, tensor: Any, out: Any = None, *, async_op: bool = False) -> Any:
        """Collect every rank's tensor, by default along a new first axis."""
        return self._call("all_gather", tensor, self._stack(tensor) if out is None else out, async_op)

    def gather(self, tensor: Any, out: Any = None, root: int = 0, *, async_op: bool = False) -> Any:
        """As `all_gather`, but only on `root`. The others get None."""
        out = None if self.rank != root else self._stack(tensor) if out is None else out
        return self._call("gather", tensor, out, async_op, detail=root)

    def scatter(self, parts: Any, out: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Fill `out` with this rank's part of `parts`, which only `root` needs to give."""
        return self._call("scatter", parts if self.rank == root else None, out, async_op, detail=root)

    def reduce_scatter(self, parts: Any, out: Any = None, op: Op = "sum", *, async_op: bool = False) -> Any:
        """Combine every rank's part for this rank."""
        if out is None and isinstance(parts, list | tuple) and len(parts) == self.size:
            out = _empty(parts[self.rank], lambda shape: shape)
        elif out is None:
            out = _empty(parts, lambda shape: (shape[0] // self.size, *shape[1:]) if shape else ())
        return self._call("reduce_scatter", parts, out, async_op, op)

    def all_to_all(
        self,
        parts: Any,
        out: Any = None,
        *,
        send_rows: Sequence[int] = (),
        receive_rows: Sequence[int] = (),
        async_op: bool = False,
    ) -> Any:
        """Send each rank its part. The rows say how to cut a single tensor, if not evenly."""
        rows = (self._numbers(send_rows), self._numbers(receive_rows))
        if out is None and isinstance(parts, list | tuple):
            out = [_empty(part, lambda shape: shape) for part in parts]
        elif out is None:
            out = _empty(parts, lambda shape: (max(0, sum(rows[1])), *shape[1:]) if rows[1] else shape)
        return self._call("all_to_all", parts, out, async_op, detail=rows)

    def send(self, tensor: Any, to: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Send to one rank. A small message does not wait for its receive, and a large one does."""
        work, _ = self._native.message(True, _message(tensor, False), (to, tag), None, async_op)
        return work and Work(work, None)

    def recv(self, tensor: Any, source: int | None = None, tag: int = 0, *, async_op: bool = False) -> Any:
        """Fill `tensor` with the next message with `tag`, from `source` or any rank. Return the sender."""
        work, peer = self._native.message(False, _message(tensor, True), (source, tag), None, async_op)
        return Work(work, None, is_receive=True) if work else peer

    def subgroup(self, ranks: Iterable[int]) -> Self | None:
        """The group of `ranks`, or None on a rank not among them. Every rank must make this call."""
        native = self._native.subgroup(self._numbers(ranks))
        return type(self)(native) if native else None

    def shrink(self) -> Self:
        """Leave this group for a new one of the ranks that are alive and call this too."""
        return type(self)(self._native.shrink())

    def abort(self) -> None:
        """Make the calls under way, and all later ones, fail on every rank."""
        self._native.abort()

    def close(self) -> None:
        """Wait for the calls in the background, and leave the group."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._native.abandon() if failure else self.close()

    def __repr__(self) -> str:
        return f"<weightplane.Group: rank {self.rank} of {self.size}>"

    def _numbers(self, given: Iterable[int]) -> list[int]:
        try:
            return [operator.index(each) for each in given]
        except TypeError as error:
            self._native.skip()
            raise UsageError(f"{given!r} is not a list of whole numbers") from error

    def _stack(self, tensor: Any) -> Any:
        return _empty(tensor, lambda shape: (self.size, *shape))

    def _call(
        self, name: str, read: Any, written: Any, async_op: bool, op: str = "sum", detail: Any = 0
    ) -> Any:
        try:
            inputs, outputs = _lent(read, False, op), _lent(written, True, op)
        except Exception:
            self._native.skip()
            raise
        work = self._native.call(name, inputs, outputs, op, detail, None, async_op)
        return Work(work, written) if work else written


def _empty(like: Any, reshape: Any) -> Any:
    """None for what is no tensor, which the call then refuses."""
    if hasattr(like, "new_empty"):
        return like.new_empty(reshape(tuple(like.shape)))
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and isinstance(like, numpy.ndarray | numpy.generic)
    return numpy.empty(reshape(like.shape), like.dtype.newbyteorder("=")) if numpy and is_array else None


def _lent(tensors: Any, writable: bool, op: str = "sum") -> list[object]:
    if tensors is None:
        return []
    named, role = {}, "output" if writable else "input"
    for index, tensor in enumerate(tensors if isinstance(tensors, list | tuple) else [tensors]):
        named[f"{role} {index}"] = _as_real(tensor, op) if "complex" in _dtype_name(tensor) else tensor
    lent, dtypes = _lend(named, writable=writable)
    return [(tensor, dtypes[name]) if name in dtypes else tensor for name, tensor in lent.items()]


def _message(tensor: Any, writable: bool) -> object:
    if len(lent := _lent(tensor, writable)) != 1:
        raise UsageError(f"a message is one tensor, and this call got {len(lent)}")
    return lent[0]


_names: dict[object, str] = {}


def _dtype_name(tensor: object) -> str:
    # NumPy takes microseconds to name a dtype.
    dtype = getattr(tensor, "dtype", None)
    return _names.get(dtype) or _names.setdefault(dtype, str(dtype))


def _as_real(tensor: Any, op: str) -> Any:
    if op not in ("sum", "mean"):
        raise UsageError(f'the operation "{op}" is not defined for {tensor.dtype}')
    if hasattr(tensor, "new_empty"):
        return tensor if tensor.is_conj() else sys.modules["torch"].view_as_real(tensor)
    return tensor[..., None].view(tensor.real.dtype)
