"""Fifty steps of a kernel and an all-reduce. The last rank's GPU goes wrong.

  healthy          nothing goes wrong
  illegal-address  a kernel of the job faults, and every later call on that GPU fails
  ecc              likewise, but it is the GPU's memory that has failed
  slow             each of its kernels and copies takes 50 ms more, and the job goes on

common.py lists the variables.
"""

import os

import torch.distributed as dist
from common import RANKS, barrier, expect, filled, goes_wrong, join, leave

# The stand-in's switches. A fault strikes the next kernel, with that CUresult.
SWITCHES = {
    "illegal-address": ("STANDIN_FAULT", "1:700"),
    "ecc": ("STANDIN_FAULT", "1:214"),
    "slow": ("STANDIN_SLOW", "50000"),
}


def main() -> None:
    join(__doc__)
    for step in range(1, 51):
        activation, gradient = filled(1024, 1), filled(65536, 1)
        for case, (name, value) in SWITCHES.items():
            if goes_wrong(case, step):
                os.environ[name] = value
        activation.relu_()
        dist.all_reduce(gradient)
        expect(gradient, RANKS)
    barrier()
    leave()


main()
