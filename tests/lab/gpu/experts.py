"""A mixture of experts: each step sends tokens to every rank, by an all-to-all.

  healthy  the splits differ by rank and step, and are announced first
  splits   the last rank drops most of its tokens after it has announced them

common.py lists the variables.
"""

import torch
import torch.distributed as dist
from common import RANK, RANKS, STEPS, barrier, expect, filled, goes_wrong, join, leave

TOKEN = 65536


def announce(sends: list[int]) -> list[int]:
    """How much each rank will send to this one."""
    receives = torch.empty(RANKS, dtype=torch.int64, device="cuda")
    dist.all_to_all_single(receives, torch.tensor(sends).cuda())
    return list(receives.tolist())


def main() -> None:
    join(__doc__)
    for step in STEPS:
        sends = [TOKEN * (4 + (step + RANK + 2 * peer) % 3) for peer in range(RANKS)]
        receives = announce(sends)
        if goes_wrong("splits", step):
            sends = [size if peer == RANK else TOKEN for peer, size in enumerate(sends)]
        tokens = filled(sum(receives), 0)
        dist.all_to_all_single(tokens, filled(sum(sends), RANK + 1), receives, sends)
        expect(tokens[-1:], RANKS)
    barrier()
    leave()


main()
