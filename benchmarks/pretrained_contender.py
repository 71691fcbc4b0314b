"""Run one contender on one workload of `pretrained_workloads`, in a process of its own.

It talks to a `Runner` as `benchmarks.contender` does. Batches differ in length, so every round has
batches of its own, which are the same for all contenders. The first update has no dropout, so that
it can be compared. Reading and padding the samples is not timed.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

import frostline as fl
from benchmarks.contender import PRECISIONS
from benchmarks.pretrained_workloads import WORKLOADS, Batch, Workload
from benchmarks.runner import peak_megabytes
from frostline.engine.managed import ManagedEngine
from frostline.fast.memory import keep_freed_memory

# With the usual `eps`, the first update is the gradient's sign, which rounding can flip.
ADAMW: dict[str, Any] = {"lr": 1e-4, "eps": 1e-3, "weight_decay": 0.0}


class Rounds:
    """Hands a contender its batches, times its updates, and waits for its turn between rounds."""

    def __init__(self, model: nn.Module, changes: str) -> None:
        self.facts: Callable[[], dict[str, float]] = dict
        """It returns what else the contender reports after each round."""
        self._model, self._changes, self._answers = model, changes, sys.stdout
        self._dropout = {m: m.p for m in model.modules() if isinstance(m, nn.Dropout)}
        self._updates, self._untimed, self._timed = 0, 0, 1
        self._rehearsed, self._per_round, self._first_loss = 0, 1, 0.0
        self._save_weights(0)
        self._started = time.perf_counter()
        for module in self._dropout:
            module.p = 0.0

    def batches(self, work: Workload, rehearse: bool = False) -> Iterator[Batch]:
        """Yield batches without end. With `rehearse`, each round first goes through its samples
        untimed and in another order, as an earlier epoch would have."""
        self._per_round = work.updates_per_round
        self._rehearsed = work.updates_per_round if rehearse else 0
        samples, size = cycle(work.samples), work.batch_size
        for number in count():
            chosen = list(islice(samples, size * (work.updates_per_round if number else 1)))
            if rehearse and number:
                chosen = random.Random(number).sample(chosen, len(chosen)) + chosen
            for start in range(0, len(chosen), size):
                before = time.perf_counter()
                batch = work.collate(chosen[start : start + size])
                self._started += time.perf_counter() - before
                yield batch

    def finish_update(self, loss: Tensor | None = None) -> None:
        if self._changes and loss is not None:
            self._first_loss = float(loss.detach())
        self._updates += 1
        if self._updates == self._untimed:
            self._started = time.perf_counter()
        if self._updates < self._untimed + self._timed:
            return
        seconds = (time.perf_counter() - self._started) / self._timed
        if self._changes:
            self._save_weights(1)
            self._changes = ""
            for module, probability in self._dropout.items():
                module.p = probability
        answer = {"seconds": seconds, "megabytes": peak_megabytes()} | self.facts()
        answer["first_loss"] = self._first_loss
        print(json.dumps(answer), file=self._answers, flush=True)
        if not sys.stdin.readline():
            sys.exit()
        self._updates, self._untimed, self._timed = 0, self._rehearsed, self._per_round
        self._started = time.perf_counter()

    def _save_weights(self, version: int) -> None:
        live = {
            n: p.detach().contiguous() for n, p in self._model.named_parameters() if p.requires_grad
        }
        save_file(live, f"{self._changes}.{version}")


def _adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    live = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(live, **ADAMW, **options)


def plain(
    work: Workload, rounds: Rounds, compile: bool = False, autocast: bool = False, **options: Any
) -> None:
    """Train in eager PyTorch, with `requires_grad_(False)` and `eval()` on the frozen part."""
    for name in work.frozen:
        work.model.get_submodule(name).eval()
    optimizer = _adamw(work.model, **options)
    is_text = work.model.main_input_name == "input_ids"
    forward = torch.compile(work.model, dynamic=is_text) if compile else work.model
    for batch in rounds.batches(work):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rounds.finish_update(loss)


def tuned(work: Workload, rounds: Rounds) -> None:
    """Add a fused optimizer and, where it helps, `torch.compile`. Keep no keys and values."""
    work.model.config.use_cache = False
    plain(work, rounds, work.gains_from_compiling, fused=True)


def in_bfloat16(work: Workload, rounds: Rounds, compile: bool = False) -> None:
    """Add autocast and a fused optimizer. Convolutions pass their weights' layout on."""
    work.model.config.use_cache = False
    work.model.to(memory_format=torch.channels_last)
    plain(work, rounds, compile, autocast=True, fused=True)


class _Batches(IterableDataset):
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        return self._batches


def trainer(work: Workload, rounds: Rounds) -> None:
    """Train with the `Trainer` of transformers. It leaves dropout on in the frozen part."""

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            rounds.finish_update()

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=10**6,
            per_device_train_batch_size=1,  # Each item of the data set is a whole batch.
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_strategy="no",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            remove_unused_columns=False,
            use_cpu=True,
        )
        transformers.Trainer(
            work.model,
            settings,
            data_collator=lambda batches: batches[0],
            train_dataset=_Batches(rounds.batches(work)),
            callbacks=[Timing()],
            optimizers=(_adamw(work.model, fused=True), None),
        ).train()


def grouped(work: Workload, rounds: Rounds) -> None:
    """Give the `Trainer` the batches of its grouping by length. They are shuffled, since its own
    order starts with the longest, and only a few are timed."""
    size, lengths = work.batch_size, [len(sample["input_ids"]) for sample in work.samples]
    order = list(LengthGroupedSampler(size, lengths=lengths))
    starts = list(range(0, len(order) - size + 1, size))
    random.Random(0).shuffle(starts)
    samples = [work.samples[index] for start in starts for index in order[start : start + size]]
    trainer(replace(work, samples=samples), rounds)


def flattened(work: Workload, rounds: Rounds) -> None:
    """Give the `Trainer` each batch as one row. On a CPU, only decoders keep its texts apart."""
    work.model.config.use_cache = False
    trainer(replace(work, collate=transformers.DataCollatorWithFlattening()), rounds)


def frostline(
    work: Workload, rounds: Rounds, rehearse: bool = False, more: Any = (), **options: Any
) -> None:
    rules = [fl.Freeze(*work.frozen) if work.frozen else [], fl.Optimize("*", fl.AdamW(**ADAMW))]
    engine = ManagedEngine(work.model, [rules, more], **options)
    if features := engine.executor.features:
        rounds.facts = lambda: {"cache_megabytes": features.store.used / 2**20}
    for batch in rounds.batches(work, rehearse):
        engine.backward(loss := engine.loss(**batch))
        engine.step()
        rounds.finish_update(loss)


CONTENDERS: dict[str, Callable[[Workload, Rounds], None]] = {
    "plain": plain,
    "tuned": tuned,
    "trainer": trainer,
    "grouped": grouped,
    "flattened": flattened,
    "frostline": frostline,
    "filling": partial(frostline, cache="memory"),
    "cached": partial(frostline, cache="memory", rehearse=True),
    "no-fast": partial(frostline, fast=False),
    "bf16": in_bfloat16,
    "bf16-compiled": partial(in_bfloat16, compile=True),
    **{name: partial(frostline, more=rules) for name, rules in PRECISIONS.items()},
}


def main(workload: str, contender: str, changes: str) -> None:
    keep_freed_memory()  # The fast path does this for its whole process.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    work = WORKLOADS[workload]()
    work.model.train()
    for name in work.frozen:
        work.model.get_submodule(name).requires_grad_(False)
    rounds = Rounds(work.model, changes)
    with redirect_stdout(sys.stderr):
        CONTENDERS[contender](work, rounds)


if __name__ == "__main__":
    main(*sys.argv[1:])
