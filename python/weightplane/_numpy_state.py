"""What checkpoints need to know of NumPy."""

from collections.abc import Sequence

import numpy as np

from ._numpy import adopt

__all__ = ["adopt", "int64s", "new_tensor", "row_numbers"]


def int64s(values: list[int]) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def row_numbers(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int64)


def new_tensor(dtype_name: str, shape: Sequence[int]) -> np.ndarray:
    return np.empty(shape, dtype_name)
