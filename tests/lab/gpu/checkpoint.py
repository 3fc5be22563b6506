"""Rank 0 saves a checkpoint at one step, while the others wait at a barrier.

  healthy    nothing goes wrong
  slow       nor here, but the disk takes 12 s, which is a stall
  stuck      the file never opens, as on a dead network file system
  disk-full  the write fails
  gather     rank 0 alone asks for the shards of the weights

common.py lists the variables.
"""

import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import (
    BAD_STEP,
    CASE,
    RANK,
    RANKS,
    STEPS,
    barrier,
    expect,
    filled,
    goes_wrong,
    join,
    leave,
)

SHARD = 65536


def gather(shard: torch.Tensor) -> torch.Tensor:
    weights = filled(RANKS * SHARD, 0)
    dist.all_gather_into_tensor(weights, shard)
    return weights


def save_checkpoint(weights: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        if CASE == "slow":
            time.sleep(12)
        elif goes_wrong("stuck", rank=0):
            os.mkfifo(path)
        elif goes_wrong("disk-full", rank=0):
            path.symlink_to("/dev/full")
        torch.save(weights, path)


def main() -> None:
    join(__doc__)
    for step in STEPS:
        shard = filled(SHARD, 1)
        dist.all_reduce(shard)
        expect(shard, RANKS)
        if step != BAD_STEP:
            continue
        if goes_wrong("gather", rank=0):
            save_checkpoint(gather(shard))
        elif CASE != "gather":
            weights = gather(shard)
            if RANK == 0:
                save_checkpoint(weights)
        barrier()
    barrier()
    leave()


main()
