"""Hands the package CUDA tensors through DLPack, on the simulated driver. torch cannot run on that."""

import ctypes
import sys
from pathlib import Path

import numpy as np

import weightplane as wp

folder = Path(sys.argv[1])
driver = ctypes.CDLL(str(folder / "libcuda.so"))
driver.cuCtxPushCurrent_v2(None)
capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
capsule_pointer.restype, capsule_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
CUDA, LEGACY_STREAM, DEVICE_FIELD = 2, 1, 40


class OnGpu:
    """A transposed matrix of float32. The array only describes it: the host cannot read it."""

    def __init__(self, rows, columns):
        address = ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(4 * rows * columns)) == 0
        self.array = np.ctypeslib.as_array(
            ctypes.cast(address.value, ctypes.POINTER(ctypes.c_float)), (columns, rows)
        ).T

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream=None, **_request):
        assert stream == LEGACY_STREAM
        capsule = self.array.__dlpack__(max_version=(1, 0))
        ctypes.c_int32.from_address(
            capsule_pointer(capsule, b"dltensor_versioned") + DEVICE_FIELD
        ).value = CUDA
        return capsule


def uploaded(array):
    wp.load_into(tensors := {"w": OnGpu(*array.shape)}, {"w": array})
    return tensors


old = np.random.default_rng(0).normal(size=(300, 500)).astype(np.float32)
new = old.copy()
new[::7, ::11] += 1
replica, patch = uploaded(old), wp.patch.make(uploaded(old), uploaded(new))
assert patch == wp.patch.make({"w": old}, {"w": new})
wp.patch.apply(replica, patch)
wp.save(replica, folder / "new.safetensors")
assert np.array_equal(wp.load(folder / "new.safetensors", framework="numpy")["w"], new)

store = wp.Checkpoints(folder / "store")
store.save_async(1, replica).wait()
store.load(into=(restored := uploaded(old)))
assert np.array_equal(wp.diff(restored, {"w": old})["w"], new - old)
