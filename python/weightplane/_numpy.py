"""All that is particular to NumPy."""

import contextlib
from typing import Any

import numpy as np

from . import _native
from ._errors import UnsupportedError
from ._options import Path


def like(device: object = "cpu") -> None:
    """Arrays need no example to be made from."""
    if str(device).partition(":")[0] != "cpu":
        raise UnsupportedError(f'NumPy arrays cannot be on {device}; use framework="torch"')


def load(model: Path, device: object, mmap: bool, options: dict[str, Any]) -> dict[str, np.ndarray]:
    like(device)
    return adopt(_native.load(model, None, mmap, options))


def adopt(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """Turn what the native module exports into arrays."""
    if any(array.dtype not in np.sctypeDict for array in arrays.values()):
        with contextlib.suppress(ImportError):
            # This teaches NumPy the names of bfloat16 and the 8-bit floats, and can take half a second.
            import ml_dtypes  # noqa: F401
    for name, array in arrays.items():
        try:
            arrays[name] = np.from_dlpack(array).view(array.dtype)
        except TypeError as error:
            raise UnsupportedError(
                f"tensor {name!r} is {array.dtype}, for which NumPy needs ml_dtypes"
            ) from error
    return arrays


def lend(tensors: dict[str, Any], dtypes: dict[str, str], *, writable: bool) -> None:
    """Put each array in `tensors` in a form that DLPack describes."""
    kinds = {kind for kind in set(map(type, tensors.values())) if issubclass(kind, np.ndarray | np.generic)}
    own = {name: array for name, array in tensors.items() if type(array) in kinds} if kinds else {}
    for name, array in own.items():
        if hasattr(array, "mask"):
            raise UnsupportedError(f"tensor {name!r} has a mask, which weights files cannot hold")
        if isinstance(array, np.generic) or not array.dtype.isnative or min(array.strides, default=0) < 0:
            if writable:
                raise UnsupportedError(f"cannot load into {name!r}: it is a scalar, reversed or big-endian")
            array = tensors[name] = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
        if array.dtype.type.__module__ == "ml_dtypes":
            tensors[name], dtypes[name] = array.view(f"u{array.itemsize}"), array.dtype.name
