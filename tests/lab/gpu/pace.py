"""usage: [STEPS=100] [LATE=RANK] pace.py CASE
Steps of 20 ms, in which the rank LATE (the last) may take longer. All of them end well.

  even        no rank does
  slow        it takes 80 ms
  slightly    it takes 23 ms
  later       it takes 80 ms in the second half of the job
  host        the second half of the ranks take 60 ms
  to-cpu      as slow, but the ranks wait in `tensor.cpu()`
  polls       as slow, but the ranks spin on `is_completed()`
  no-wait     as slow, but the ranks wait only at the end
  first-waits as slow, but only rank 0 waits in each step
  metrics     as slow, and each step also reduces and reads six numbers
  loader      its DataLoader has two workers, which take 160 ms for a batch
  gpu         its GPU takes 20 ms longer for each piece of work
  kernels     the same, and the ranks copy no batch to their GPUs, and so wait only once in a step
  queued      it launches four times as many kernels of 4 ms before each all-reduce
  starved     the steps compute, and it has the lowest priority beside a busy process
  rotating    in each step another rank takes 80 ms
  shifts      every 15 steps another rank does
  pipeline    the ranks are stages that take 10, 40 and 20 ms, and reduce the loss together
  checkpoint  rank 0 writes for a second after every 20 steps, and all then meet at a barrier
  overlapped  the GPUs take 60 ms, and it meanwhile prepares its next batch for 30 ms
"""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from common import CASE, LAST, RANK, RANKS, barrier, expect, filled, join, leave, say
from torch.utils.data import DataLoader

STEPS = int(os.environ.get("STEPS", "100"))
IS_LATE = int(os.environ.get("LATE", LAST)) == RANK
SIZE = 16384
AS_SLOW = ("slow", "to-cpu", "polls", "no-wait", "first-waits", "metrics")


class Shards:
    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.16 if IS_LATE else 0.01)
        return torch.ones(8)


def milliseconds(step: int) -> int:
    if CASE == "slightly":
        return 23 if IS_LATE else 20
    if CASE == "host":
        return 60 if RANK >= RANKS // 2 else 20
    is_slow = {
        "later": IS_LATE and step >= STEPS // 2,
        "rotating": step % RANKS == RANK,
        "shifts": step // 15 % RANKS == RANK,
    }.get(CASE, IS_LATE and CASE in AS_SLOW)
    return 80 if is_slow else 20


def load_batch(step: int) -> None:
    time.sleep(milliseconds(step) / 1000)


def compute() -> None:
    until = time.thread_time() + 0.005
    while time.thread_time() < until:
        pass


def pass_on() -> None:
    activation = filled(SIZE, 1)
    if RANK != 0:
        dist.recv(activation, RANK - 1)
        torch.cuda.synchronize()
    time.sleep((0.01, 0.04, 0.02)[RANK % 3])
    if RANK != LAST:
        dist.send(activation, RANK + 1)


def reduce(size: int) -> torch.Tensor:
    tensor = filled(size, 1)
    work = dist.all_reduce(tensor, async_op=CASE == "polls")
    while work and not work.is_completed():
        pass
    return tensor


def train(step: int) -> None:
    if CASE == "pipeline":
        pass_on()
    elif CASE == "starved":
        compute()
    else:
        load_batch(step)
    gradient = reduce(SIZE)
    if CASE == "overlapped" and IS_LATE:
        time.sleep(0.03)
    expect(gradient.cpu() if CASE == "to-cpu" else gradient, RANKS)
    for _ in range(6 if CASE == "metrics" else 0):
        expect(reduce(1), RANKS)
    if CASE == "checkpoint" and step % 20 == 19:
        time.sleep(1 if RANK == 0 else 0)
        barrier()


def starve() -> subprocess.Popen[bytes]:
    """Only this thread is moved, so the stand-in GPU's own threads run as before."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    hog = subprocess.Popen([sys.executable, "-c", spin])
    os.nice(12)
    return hog


def main() -> None:
    loader = DataLoader(Shards(), num_workers=2)
    batches = iter(loader) if CASE == "loader" else None
    join(__doc__)
    gradient = reduce(SIZE)
    expect(gradient, RANKS)
    say("at work")
    if CASE == "overlapped" or (CASE in ("gpu", "kernels") and IS_LATE):
        os.environ["STANDIN_SLOW"] = "60000" if CASE == "overlapped" else "20000"
    hog = starve() if CASE == "starved" and IS_LATE else None
    for step in range(STEPS):
        if batches:
            next(batches)
        if CASE in ("no-wait", "first-waits"):
            load_batch(step)
            dist.all_reduce(gradient)
            if (CASE, RANK) == ("first-waits", 0):
                gradient[0].item()
        elif CASE == "queued":
            os.environ["STANDIN_SLOW"] = "4000"
            for _ in range(16 if IS_LATE else 4):
                gradient.relu_()
            dist.all_reduce(gradient)
            gradient[0].item()
        elif CASE == "kernels":
            load_batch(step)
            dist.all_reduce(gradient.relu_())
            gradient[0].item()
        else:
            train(step)
    if hog:
        hog.kill()
    barrier()
    leave()


main()
