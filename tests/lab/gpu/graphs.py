"""A step with an all-reduce is captured in a CUDA graph, and replayed. The last rank goes wrong.

  healthy    nothing goes wrong
  straggler  it sleeps for ever
  skip       it leaves out a replay

common.py lists the variables.
"""

import time

import torch
import torch.distributed as dist
from common import FOR_EVER, RANK, RANKS, STEPS, barrier, expect, filled, goes_wrong, join, leave

COUNT = 65536


def load_batch() -> None:
    time.sleep(FOR_EVER)


def main() -> None:
    join(__doc__)
    gradient = filled(COUNT, 0)
    # The first collective makes the communicator, which a capture cannot.
    dist.all_reduce(gradient)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(gradient)
    for step in STEPS:
        if goes_wrong("straggler", step):
            load_batch()
        if goes_wrong("skip", step):
            continue
        gradient.copy_(filled(COUNT, step + RANK))
        graph.replay()
        expect(gradient, RANKS * step + RANKS * (RANKS - 1) / 2)
    barrier()
    # NCCL keeps a communicator for as long as a graph refers to it.
    graph.reset()
    leave()


main()
