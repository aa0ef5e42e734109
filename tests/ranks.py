"""Run under torchrun: train on inputs whose range differs a hundredfold between ranks, and save each rank's state."""

import gc
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qemu_tidl as qt
from tests.trainees import Residual, batch, chain


def train(model, start, loudness, **settings):
    if start == "calibrated":
        qt.calibrate(model, [batch()[0] * loudness], progress=False)
    wrapped = DistributedDataParallel(model, **settings)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    for step in range(4):
        if step == 1:
            qt.prune(wrapped, 0.5, batch()[0])
        frames, labels = batch()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(wrapped(frames * loudness), labels).backward()
        optimizer.step()
    return model.state_dict()


def collectives_per_step():
    model = DistributedDataParallel(qt.calibrate(qt.prepare(Residual(), batch()[0]), [batch()[0]], progress=False))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        for _ in range(40):
            model(batch()[0]).sum().backward()
    return all_reduce.call_count / 40


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank, states = dist.get_rank(), {}
    torch.manual_seed(rank)
    loudness = (0.1, 10)[rank]
    for start in "uncalibrated", "calibrated":
        states[f"prepared, {start}"] = train(qt.prepare(Residual(), batch()[0]), start, loudness)
        states[f"drop-in, {start}"] = train(chain(qt.nn), start, loudness)
    states["no broadcast"] = train(chain(qt.nn), "uncalibrated", loudness, broadcast_buffers=False)
    assert collectives_per_step() == 1
    torch.save(states, Path(sys.argv[1], f"{rank}.pt"))
    dist.barrier()
    gc.collect()  # frees the wrappers, so that gloo's threads end before Python does
    dist.destroy_process_group()
