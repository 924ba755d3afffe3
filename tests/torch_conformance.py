"""Runs the cases of PyTorch's own `distributed_test` on two ranks: `torch_conformance.py BACKEND`.

Many cases run only for a backend named "gloo", so ours is registered under that name.
"""

import multiprocessing
import os
import sys
import unittest

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}

import torch._dynamo  # noqa: F401  (once, and not in every case)
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test

from weightplane.distributed import create

if sys.argv[1] == "weightplane":
    dist.Backend.register_backend("gloo", create, devices=["cpu"])
    # These make cases look for profiler events called "gloo:...". Ours are torch's own, "c10d::...".
    distributed_test.PROFILING_SUPPORTED_BACKENDS.remove("gloo")
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.remove("gloo")


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


names = sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(Cases)
for name in names:
    result = unittest.TestResult()
    Cases(name).run(result)
    faults = [trace for _, trace in result.errors + result.failures]
    print("CASE", name, "failed" if faults else "skipped" if result.skipped else "passed", flush=True)
    print(*faults, file=sys.stderr)
