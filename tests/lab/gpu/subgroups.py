"""Ranks in rows of two: each step reduces along the row, then along the column.

  healthy    nothing goes wrong
  skip       the last rank leaves out its row's collective
  straggler  it sleeps for ever, and holds up ranks with which it shares no subgroup

It needs an even number of ranks. common.py lists the variables.
"""

import time

import torch.distributed as dist
from common import (
    FOR_EVER,
    RANKS,
    STEPS,
    TIMEOUT,
    barrier,
    expect,
    filled,
    goes_wrong,
    join,
    leave,
)


def load_batch() -> None:
    time.sleep(FOR_EVER)


def main() -> None:
    join(__doc__)
    rows = [[first, first + 1] for first in range(0, RANKS, 2)]
    columns = [list(range(first, RANKS, 2)) for first in range(2)]
    row, _ = dist.new_subgroups_by_enumeration(rows, timeout=TIMEOUT)
    column, _ = dist.new_subgroups_by_enumeration(columns, timeout=TIMEOUT)
    barrier()
    for step in STEPS:
        if goes_wrong("straggler", step):
            load_batch()
        gradient = filled(65536, 1)
        if not goes_wrong("skip", step):
            dist.all_reduce(gradient, group=row)
        dist.all_reduce(gradient, group=column)
        expect(gradient, RANKS)
    barrier()
    leave()


main()
