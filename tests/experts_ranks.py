"""Threads as the ranks of a `wp.Group`, which start far sooner than processes."""

from concurrent.futures import ThreadPoolExecutor

import torch

import weightplane as wp
from weightplane import _membership
from weightplane._ranks import Board


def on_ranks(count, work):
    """The future of `work(group)` on each rank."""
    store = torch.distributed.HashStore()

    def run(rank):
        # The public ways to join allow only one rank in a process.
        with wp.Group(_membership.through(Board(store, "", rank, count, 120), {"timeout": 120})) as group:
            try:
                return work(group)
            finally:
                # A rank that left early would be the fault that the others report.
                group.barrier()

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(run, rank) for rank in range(count)]
