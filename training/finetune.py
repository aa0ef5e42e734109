"""The loop that both scripts share: calibrate, fine-tune, export.

Everything random in a step follows from the seed and the step's number. So a checkpoint needs no generator's
state, and a resumed run repeats an unbroken one.
"""

import copy
import gc
import itertools
import math
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from folders import NO_LABEL, Key, Pictures
from options import PLACES
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.utils.data import DataLoader

import qemu_tidl as qt

PRUNING_STEPS = 20
PRUNING_SHARE = 0.5
"""Sparsity rises over this first share of the run."""
FROZEN_SHARE = 0.3
TRIAL_STEPS, TOLERATED_LOSS = 30, 1.02
"""BatchNorm is frozen throughout if so many live steps without training raise the loss by this factor."""

console = Console(markup=False, highlight=False, soft_wrap=True, quiet=os.environ.get("RANK", "0") != "0")


@dataclass(frozen=True)
class Task:
    pictures: Callable[[Path, str, tuple[int, ...], int, bool, qt.Preprocessing], Pictures]
    score_axes: tuple[str, ...]
    metric_name: str
    metric: Callable[[Tensor, Tensor, Tensor], Tensor]
    """From each class's counts of correct, predicted and labelled items."""


class Run:
    def __init__(self, task: Task, options: Namespace) -> None:
        self.task, self.options, self.device = task, options, torch.device(options.device)
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        torch.manual_seed(options.seed)
        loaded = qt.load_model(options.model, options.checkpoint, [options.input_shape])
        if loaded.calibrated:
            raise qt.TidlError(f"{options.checkpoint} is already quantized. Give the float model's checkpoint.")
        self.teacher, self.example = loaded.model.to(self.device).eval(), loaded.example[0].to(self.device)
        self.classes = self._classes()
        steps = qt.Preprocessing([255 * x for x in options.mean], [1 / (255 * x) for x in options.std])
        self.train, self.val = (
            task.pictures(
                options.data,
                split,
                options.input_shape,
                self.classes,
                options.flip,
                steps,
            )
            for split in ("train", "val")
        )
        self.epoch_steps = math.ceil(len(self.train) / (options.batch_size * self.world))
        self.steps = options.epochs * self.epoch_steps
        self.path = options.out / "checkpoint.pt"
        self.settings = {key: value for key, value in vars(options).items() if key not in PLACES}
        self.settings |= {"processes": self.world, "pictures": len(self.train)}
        self.contents = {
            "the float model": checkpoints.of_model(self.teacher),
            "the training pictures": checkpoints.of_files(self.train.files, options.data),
        }
        if options.frozen is None:  # it is measured at the start, and a resumed run keeps that
            del self.settings["frozen"]
        self.best: dict[str, Any] = {}
        """The score, the title and the state of the best model so far."""
        self.earlier = checkpoints.load(self.path, self.settings, self.contents) if self.path.exists() else None
        self.model = self._prepared()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), options.lr)

    def _prepared(self) -> nn.Module:
        name, bits = self.options.target, self.options.weight_bits
        target: qt.targets.Target
        target = qt.targets.Eve(weight_bits=bits) if name == "eve" else qt.targets.C7x(soc=name, bits=bits)
        if self.earlier:  # it keeps the settings that were the defaults when it began
            target = qt.load_model(self.options.model, self.path, [self.options.input_shape]).trained_for or target
        ends = self.train.preprocessing.values(np.tile([0, 255], (self.options.input_shape[0], 1)))
        span = float(ends.min()), float(ends.max())
        return qt.prepare(self.teacher, self.example, target=target, input_range=span)

    @torch.no_grad()
    def _classes(self) -> int:
        scores, axes = self.teacher(self.example), self.task.score_axes
        if not (isinstance(scores, Tensor) and scores.is_floating_point() and scores.dim() == len(axes)):
            raise qt.TidlError(f"{self.options.model} must return one tensor of scores, {' x '.join(axes)}.")
        return scores.shape[1]

    def _batches(self, pictures: Pictures, keys: Iterable[list[Key]]) -> Iterator[tuple[Tensor, Tensor]]:
        for frames, labels in DataLoader(pictures, batch_sampler=keys, num_workers=self.options.workers):
            yield frames.to(self.device), labels.to(self.device)

    def _plain_batches(self, pictures: Pictures, indices: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        chunks = [chunk.tolist() for chunk in indices.split(self.options.batch_size) if len(chunk)]
        return self._batches(pictures, [[(index, None) for index in chunk] for chunk in chunks])

    def _training_keys(self, first_step: int) -> Iterator[list[Key]]:
        """An epoch's last batch is filled up from its first, so that every rank takes equal steps."""
        slots = torch.arange(self.epoch_steps * self.world * self.options.batch_size)
        for epoch in range(first_step // self.epoch_steps, self.options.epochs):
            generator = torch.Generator().manual_seed(hash((self.options.seed, epoch)))
            order = torch.randperm(len(self.train), generator=generator)[slots % len(self.train)]
            keys = torch.stack([order, torch.randint(2**62, order.shape, generator=generator)], dim=1)
            mine = keys.view(self.epoch_steps, self.world, -1, 2)[:, self.rank]
            yield from mine[max(0, first_step - epoch * self.epoch_steps) :].tolist()

    def start(self) -> int:
        """Resume or calibrate, and return the number of steps already taken."""
        if state := self.earlier:
            self.model.load_state_dict(state["model"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.settings["frozen"], self.best = state["settings"]["frozen"], state.get("best", {})
            console.print(f"Resuming from step {state['step']} of {self.steps}")
            return state["step"]
        self._report("Float", self.teacher)
        sample = torch.randperm(len(self.train))[: self.options.calibration_frames]
        qt.calibrate(self.model, self._plain_batches(self.train, sample), progress=self.rank == 0)
        loss = self._judge("Calibrated", 0)
        if "frozen" not in self.settings:  # a pruned model needs new statistics
            self.settings["frozen"] = FROZEN_SHARE if self.options.sparsity else self._frozen_share(loss)
        self._save(0)
        return 0

    @torch.no_grad()
    def _frozen_share(self, loss: float) -> float:
        """Live BatchNorms forget their statistics on few or small batches, and undo the rounding of coarse weights."""
        trial = copy.deepcopy(self.model).train()
        qt.freeze(trial, batch_norm=False, ranges=False)
        for frames, _ in self._batches(self.train, itertools.islice(self._training_keys(0), TRIAL_STEPS)):
            trial(frames)
        is_harmed = self._scores(trial)[1] > loss * TOLERATED_LOSS
        console.print(f"BatchNorm stays {'frozen' if is_harmed else f'live until the last {FROZEN_SHARE:.0%}'}")
        return 1.0 if is_harmed else FROZEN_SHARE

    def _judge(self, title: str, step: int) -> float:
        """Keep the model if it is the best so far, and has all the zeros that were asked for. Returns its loss."""
        score, loss = self._report(title, self.model)
        is_pruned = not self.options.sparsity or step > PRUNING_SHARE * self.steps
        if is_pruned and [score, -loss] > self.best.get("score", [-1.0]):
            self.best = {"score": [score, -loss], "title": title, "model": copy.deepcopy(self.model.state_dict())}
        return loss

    def fit(self, first_step: int) -> None:
        model = self.model
        if self.world > 1:
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=self._has_unused_parameters())
        batches = enumerate(self._batches(self.train, self._training_keys(first_step)), first_step)
        bar = track(batches, "Fine-tuning", self.steps, first_step, console=console, disable=not console.is_terminal)
        for step, (frames, labels) in bar:
            self._follow_schedule(step)
            self.optimizer.zero_grad()
            self._loss(_main_scores(model.train()(frames)), frames, labels).backward()
            self.optimizer.step()
            epoch, rest = divmod(step + 1, self.epoch_steps)
            if not rest:
                self._judge(f"Epoch {epoch}", step + 1)
            if not rest or (step + 1) % self.options.save_every == 0:
                self._save(step + 1)
        if self.world > 1:
            dist.barrier()

    def _has_unused_parameters(self) -> bool:
        """Such as those of an auxiliary head, which the device does not run."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(self.model.eval()(self.example).sum(), parameters, allow_unused=True)
        return any(gradient is None for gradient in gradients)

    def _follow_schedule(self, step: int) -> None:
        options = self.options
        torch.manual_seed(hash((options.seed, step, self.rank)))
        self.optimizer.param_groups[0]["lr"] = options.lr * (1 + math.cos(math.pi * step / self.steps)) / 2
        frozen = step >= self.steps * (1 - self.settings["frozen"])
        qt.freeze(self.model, batch_norm=frozen, ranges=frozen)
        # Cubic: most weights go early, while the learning rate can still make up for them.
        shares = (count / PRUNING_STEPS for count in range(1, PRUNING_STEPS + 1))
        ramp = {int(share * PRUNING_SHARE * self.steps): 1 - (1 - share) ** 3 for share in shares}
        if options.sparsity and step in ramp:
            qt.prune(self.model, options.sparsity * ramp[step], self.example)

    def _loss(self, scores: Tensor, frames: Tensor, labels: Tensor) -> Tensor:
        labelled = (labels != NO_LABEL).sum().clamp(min=1)
        loss = F.cross_entropy(_at_size_of(labels, scores), labels, reduction="sum") / labelled
        if not self.options.distill:
            return loss
        with torch.no_grad():
            taught = self.teacher(frames).softmax(1)
        return torch.lerp(loss, F.cross_entropy(scores, taught), self.options.distill)

    def _report(self, title: str, model: nn.Module) -> tuple[float, float]:
        score, loss = self._scores(model)
        console.print(f"{title}: {self.task.metric_name} {score:.2%}")
        return score, loss

    @torch.no_grad()
    def _scores(self, model: nn.Module) -> tuple[float, float]:
        """The task's metric and the loss. Each rank scores its share, with the first rank's statistics."""
        if self.world > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)
        counts = torch.zeros(3, self.classes, dtype=torch.long, device=self.device)
        loss = torch.zeros((), device=self.device)
        for frames, labels in self._plain_batches(self.val, torch.arange(len(self.val))[self.rank :: self.world]):
            known, scores = labels != NO_LABEL, _at_size_of(labels, model.eval()(frames))
            loss += F.cross_entropy(scores, labels, reduction="sum")
            predicted, labels = scores.argmax(1)[known], labels[known]
            groups = labels[predicted == labels], predicted, labels
            counts += torch.stack([group.bincount(minlength=self.classes) for group in groups])
        if self.world > 1:
            dist.all_reduce(counts)
            dist.all_reduce(loss)
        return float(self.task.metric(*counts)), float(loss)

    def _save(self, step: int) -> None:
        # On every rank, since each then chooses its scales anew, as it would on resuming.
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "best": self.best}
        if self.rank == 0:
            checkpoints.save(self.path, state | {"step": step, "settings": self.settings, "contents": self.contents})

    def export(self) -> None:
        if self.rank == 0:
            if self.best:  # a finished run of the first release kept none
                self.model.load_state_dict(self.best["model"])
                console.print(f"The best model is '{self.best['title']}'")
            frames, _ = next(self._plain_batches(self.val, torch.arange(len(self.val))))
            options, pixels = self.options, "L" if frames.shape[1] == 1 else "RGB"
            preprocessing = {
                "pixels": pixels,
                "divisor": 255,
                "mean": options.mean,
                "std": options.std,
                "keeps_aspect": self.val.keeps_aspect,
            }
            with warnings.catch_warnings(action="ignore", category=qt.TidlWarning):
                result = qt.export(self.model, frames, options.out / "export", preprocessing=preprocessing)
            for warning in result.warnings:
                console.print(f"Warning: {warning}")
            console.print(f"Exported to {result.folder}")


def _main_scores(result: Any) -> Tensor:
    """In `train()`, a model may return an auxiliary head's scores behind its own."""
    return result if isinstance(result, Tensor) else result[0]


def _at_size_of(labels: Tensor, scores: Tensor) -> Tensor:
    """Many segmentation networks score a smaller map than they are given."""
    return scores if scores.shape[2:] == labels.shape[1:] else F.interpolate(scores, labels.shape[1:], mode="bilinear")


def main(task: Task, options: Namespace) -> int:
    if dist.is_torchelastic_launched():
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    try:
        run = Run(task, options)
        run.fit(run.start())
        run.export()
    except qt.TidlError as error:
        # A DataLoader puts its worker's traceback in front of the message.
        print(f"Error: {str(error).rpartition('TidlError: ')[2].strip()}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    finally:
        if dist.is_initialized():
            # Cycles keep the DDP wrapper alive, and with it threads that can abort the process as Python exits.
            gc.collect()
            dist.destroy_process_group()
    return 0
