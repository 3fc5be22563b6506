"""DistributedDataParallel, fed by a DataLoader with workers. The last rank goes wrong.

  healthy        nothing goes wrong, in two epochs of five steps
  stuck-worker   a worker's read never returns
  killed-worker  a worker gets SIGKILL, as it would for want of memory
  uneven         the rank has a batch less than the others
  unused         its forward pass leaves out a parameter, which DDP refuses

common.py lists the variables.
"""

import os
import signal
import time

import torch
from common import FOR_EVER, barrier, goes_wrong, join, leave
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

WIDTH, EPOCHS, BATCHES = 1024, 2, 5


def read_shard(step: int) -> torch.Tensor:
    if goes_wrong("stuck-worker", step):
        time.sleep(FOR_EVER)
    if goes_wrong("killed-worker", step):
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.ones(WIDTH)


class Shards(Dataset):
    """One sample for each of these steps."""

    def __init__(self, steps: range) -> None:
        self.steps = steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return self.steps[index], read_shard(self.steps[index])


class Model(torch.nn.Module):
    """It multiplies no matrices, since cuBLAS does not run on the stand-in."""

    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(WIDTH))
        self.shift = torch.nn.Parameter(torch.zeros(WIDTH))

    def forward(self, step: int, batch: torch.Tensor) -> torch.Tensor:
        scaled = batch * self.scale
        # A step early, so that DDP refuses the next one before the epoch's barrier comes.
        return scaled if goes_wrong("unused", step + 1) else scaled + self.shift


def main() -> None:
    device = join(__doc__)
    model = DistributedDataParallel(Model().to(device), device_ids=[device.index])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        steps = range(epoch * BATCHES + 1, (epoch + 1) * BATCHES + 1)
        if goes_wrong("uneven", steps[-1]):
            steps = steps[:-1]
        for step, batch in DataLoader(Shards(steps), num_workers=2, pin_memory=True):
            optimizer.zero_grad()
            loss = model(int(step), batch.to(device, non_blocking=True)).sum()
            loss.backward()
            optimizer.step()
            loss.item()
        barrier()
    leave()


if __name__ == "__main__":
    main()
