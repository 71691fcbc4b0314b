"""How one sample's value is computed, and the digest that stands for that.

A recipe's digest covers its operation, its frozen tensors and its operands' digests. With the
digests of a sample's inputs, it fixes every bit of the result: samples are computed one at a time,
from fresh copies, so neither a batch's size nor a place in it can matter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
import xxhash
from torch import Tensor

from frostline.codecs.tensor_bytes import checksum
from frostline.fast.folds import Folds
from frostline.fast.program import Fused
from frostline.plan.dataflow import ancestors

_serial = count()


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def memory_order(strides: Sequence[int], axis: int) -> list[int]:
    """The batch axis, and then the others from the outermost."""
    return sorted(range(len(strides)), key=lambda dim: (dim != axis, -strides[dim]))


class Source:
    """The samples of a tensor that the frozen part is given."""

    def __init__(self, tensor: Tensor, axis: int, samples: int, is_steady: bool = True) -> None:
        self._tensor, self._axis, self._extent = tensor, axis, tensor.shape[axis] // samples
        self._order = memory_order(tensor.stride(), axis)
        self._keys: dict[int, str] = {}
        self.is_steady = is_steady
        """Whether it does not depend on anything that trains."""
        self.size = tensor.nbytes // samples
        shape = (*tensor.shape[:axis], self._extent, *tensor.shape[axis + 1 :])
        self.digest = digest_of(shape, self._order, tensor.dtype, tensor.device.type)

    def key(self, sample: int) -> str:
        if sample not in self._keys:
            self._keys[sample] = checksum(self._part(sample, sample + 1).permute(self._order))
        return self._keys[sample]

    def read(self, start: int, stop: int) -> Tensor:
        part = self._part(start, stop)
        like: Any = {"dtype": part.dtype, "device": part.device}
        return torch.empty_permuted(part.shape, self._order, **like).copy_(part)

    def _part(self, start: int, stop: int) -> Tensor:
        return self._tensor.narrow(self._axis, start * self._extent, (stop - start) * self._extent)


@dataclass(eq=False, slots=True)
class Recipe:
    digest: str
    run: Any
    """A function of the operands, a `Source`, or a tensor that all samples share."""
    operands: tuple["Recipe", ...] = ()
    sources: tuple[Source, ...] = ()
    flops: int = 0
    """Of its own step, for one sample."""
    kept: dict[int, tuple[Tensor, bool]] | None = None
    """By sample, if the model still holds this value and may ask for it."""
    serial: int = field(default_factory=_serial.__next__)

    @classmethod
    def of_step(cls, words: object, run: Any, operands: Sequence["Recipe"], flops: int) -> "Recipe":
        sources = list(dict.fromkeys(source for part in operands for source in part.sources))
        wiring = [(part.digest, list(map(sources.index, part.sources))) for part in operands]
        return cls(digest_of(words, wiring), run, tuple(operands), tuple(sources), flops)

    def key(self, sample: int) -> str:
        return digest_of([source.key(sample) for source in self.sources])

    def steps(self, is_known: Callable[["Recipe"], object] = lambda _: False) -> list["Recipe"]:
        """All that it needs, in order."""
        needed = ancestors([self], lambda recipe: () if is_known(recipe) else recipe.operands)
        return sorted(needed, key=lambda recipe: recipe.serial)

    def compute(self, start: int, stop: int, folds: Folds | None) -> Tensor:
        """Without `folds`, every operation runs as it was written."""
        alone = start if folds and stop == start + 1 else None
        steps = self.steps(lambda recipe: recipe.kept and alone in recipe.kept)
        last_use = {operand: step for step in steps for operand in step.operands}
        values: dict[Recipe, tuple[Tensor, bool]] = {}
        for step in steps:
            if step.kept and alone in step.kept:
                values[step] = step.kept[alone]
                continue
            values[step] = step._run([values[o] for o in step.operands], start, stop, folds)
            if step.kept is not None and alone is not None:
                step.kept[alone] = values[step]
            for operand in step.operands:
                if last_use[operand] is step:
                    values.pop(operand, None)
        return values[self][0]

    def _run(
        self, given: list[tuple[Tensor, bool]], start: int, stop: int, folds: Folds | None
    ) -> tuple[Tensor, bool]:
        """The value, and whether it is known to be finite."""
        run, operands = self.run, [value for value, _ in given]
        if isinstance(run, Tensor):
            return run, False
        if isinstance(run, Source):
            return run.read(start, stop), False
        if not isinstance(run, Fused):
            return run(*operands), False  # A logarithm, say, makes NaN of finite values.
        if folds is None:
            return run.as_written(*operands), False
        run.fold = run.fold or folds.get(run.conv, run.norm)
        run.finite = run.fold.is_finite and all(known or _is_finite(x) for x, known in given)
        return run(*operands), run.finite


def _is_finite(value: Tensor) -> bool:
    return value.is_cpu and bool(value.sum().isfinite())
