"""Ten steps of all-reduce. Unless a case says otherwise, the last rank goes wrong.

  healthy      nothing goes wrong; each step uses two groups
  helpers      nor here; each rank kills a helper, and has another look for a hidden GPU
  straggler    it sleeps for ever
  stopped      it gets SIGSTOP
  killed       it gets SIGKILL
  raises       it raises an exception
  restart      it exits, in the first attempt only
  gloo         it enters a Gloo barrier alone
  frozen       its GPU stops
  count        it passes half the count
  kind         it broadcasts
  skip         it leaves the step out
  order        it swaps two groups
  absent       it never comes to the first collective
  absent-root  rank 0 never does
  no-destroy   rank 0 never comes to destroy_process_group
  recv         every rank receives before it sends
  pipeline     the ranks are the stages of a pipeline, and the first sleeps
  same-gpu     all ranks take GPU 0

common.py lists the variables.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from common import (
    BAD_STEP,
    CASE,
    FOR_EVER,
    LAST,
    RANK,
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

COUNT = 262144
IS_RESTARTED = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def load_batch() -> None:
    time.sleep(FOR_EVER)


def run_helpers() -> None:
    helper = multiprocessing.get_context("fork").Process(target=load_batch)
    helper.start()
    look = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    without_gpus = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", look], env=without_gpus, check=True)
    helper.kill()
    helper.join()


def prepare(step: int, gloo: dist.ProcessGroup | None) -> None:
    """The faults that come before a step's collectives."""
    if goes_wrong("straggler", step):
        load_batch()
    elif goes_wrong("stopped", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    elif goes_wrong("killed", step):
        os.kill(os.getpid(), signal.SIGKILL)
    elif goes_wrong("raises", step):
        raise ValueError("bad sample")
    elif not IS_RESTARTED and goes_wrong("restart", step):
        os._exit(3)
    elif goes_wrong("gloo", step):
        dist.barrier(group=gloo)
    elif goes_wrong("frozen", step):
        os.environ["STANDIN_FREEZE"] = "/"
        torch.empty(1024, device="cuda").zero_()


def reduce(step: int, gradient: torch.Tensor, second: dist.ProcessGroup | None) -> None:
    is_swapped = goes_wrong("order", step)
    if second and not is_swapped:
        dist.all_reduce(filled(1024, 0), group=second)
    if goes_wrong("kind", step):
        dist.broadcast(gradient, 0)
    elif goes_wrong("count", step):
        dist.all_reduce(gradient[: COUNT // 2])
    else:
        dist.all_reduce(gradient)
    if is_swapped:
        dist.all_reduce(filled(1024, 0), group=second)
    expect(gradient, RANKS * (RANKS + 1) / 2)


def pass_on(step: int, activation: torch.Tensor) -> None:
    if goes_wrong("pipeline", step, rank=0):
        load_batch()
    if RANK != 0:
        dist.recv(activation, RANK - 1)
    if RANK != LAST:
        dist.send(activation, RANK + 1)
    torch.cuda.synchronize()


def main() -> None:
    if goes_wrong("same-gpu", rank=RANK):
        join(__doc__, gpu=0)
    else:
        join(__doc__)
    second = dist.new_group(timeout=TIMEOUT) if CASE in ("healthy", "order") else None
    gloo = dist.new_group(backend="gloo") if CASE == "gloo" else None
    if goes_wrong("absent") or goes_wrong("absent-root", rank=0):
        load_batch()
    if IS_RESTARTED and RANK == 0:
        time.sleep(3)  # It reads the checkpoint.
    for step in STEPS:
        gradient = filled(COUNT, RANK + 1)
        prepare(step, gloo)
        if CASE == "helpers" and step == BAD_STEP:
            run_helpers()
        if goes_wrong("recv", step, rank=RANK):
            dist.recv(gradient, (RANK - 1) % RANKS)
            dist.send(gradient, (RANK + 1) % RANKS)
        if CASE == "pipeline":
            pass_on(step, gradient)
        elif not goes_wrong("skip", step):
            reduce(step, gradient, second)
    barrier()
    if goes_wrong("no-destroy", rank=0):
        load_batch()
    leave()


main()
