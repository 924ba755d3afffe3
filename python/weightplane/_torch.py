"""All that is particular to torch."""

from typing import Any

import torch

from . import _native
from ._errors import UnsupportedError, UsageError
from ._options import Path


def like(device: Any = "cpu") -> torch.Tensor:
    """An example that tells the native module to make torch tensors, and where."""
    try:
        wanted = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device of this machine; use cpu, cuda or cuda:N") from error
    if wanted.type == "cuda" and (wanted.index or 0) >= (count := torch.cuda.device_count()):
        raise UnsupportedError(
            f"cannot use {wanted}: torch finds {count or 'no'} GPUs; choose another device"
        )
    if wanted.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"cannot use {wanted}: only cpu and cuda are supported")
    return torch.empty(0, device=wanted)


def load(model: Path, device: object, mmap: bool, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    return _native.load(model, like(device), mmap, options)


def lend(tensors: dict[str, Any], dtypes: dict[str, str], *, writable: bool) -> None:
    """Make the memory of each torch tensor in `tensors` mean what its dtype and strides say."""
    kinds = {kind for kind in set(map(type, tensors.values())) if issubclass(kind, torch.Tensor)}
    # A dict, as a pair for each of many tensors would set off the garbage collector.
    own = {name: tensor for name, tensor in tensors.items() if type(tensor) in kinds} if kinds else {}
    wrappers = {kind for kind in kinds if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__}
    for name, tensor in own.items():
        if type(tensor) in wrappers:
            kind = type(tensor).__name__
            raise UnsupportedError(
                f"tensor {name!r} is a {kind}, which wraps other tensors; pass a plain one"
            )
        if fault := _fault(tensor):
            raise UnsupportedError(f"cannot use tensor {name!r}: {fault}")
        if tensor.is_neg() or tensor.is_conj():
            if writable:
                raise UnsupportedError(f"cannot load into {name!r}: it is a negated or conjugated view")
            tensors[name] = tensor.resolve_conj().resolve_neg()
    if writable:
        # Autograd must learn of the write, or it would use stale values without a word.
        torch.autograd.graph.increment_version(
            [tensor for tensor in own.values() if not tensor.is_inference()]
        )


def _fault(tensor: torch.Tensor) -> str | None:
    """Why `tensor` is not plain values in memory. DLPack trusts its shape, whatever its storage holds."""
    if tensor.is_meta:
        return "it is on the meta device, and has no data; give it values"
    if tensor.is_quantized:
        return "it is quantised by torch; call dequantize() on it"
    if tensor.is_nested:
        return "it is nested; call unbind() on it"
    if tensor.layout is not torch.strided:
        return f"its layout is {tensor.layout}; call to_dense() on it"
    if not (reach := tensor.nbytes):
        return None
    if not tensor.is_contiguous():
        last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride(), strict=True))
        reach = (last + 1) * tensor.itemsize
    if offset := tensor.storage_offset():
        reach += int(offset) * tensor.itemsize
    if reach > (held := tensor.untyped_storage().nbytes()):
        return (
            f"it needs {reach} bytes of its storage, which has {held}: that was freed or shrunk, "
            "as FSDP does; gather the tensor first"
        )
    return None
