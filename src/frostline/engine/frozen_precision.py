"""Carry out the rule `FrozenPrecision`: decide for each layer on its first batch, and keep that.

A decision is made once, from one batch, and is then part of the engine's state. So a layer stays a
fixed function of each sample, and a run that resumes computes what it would have.
"""

import json
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from frostline._torch_compat import tree_leaves
from frostline.engine.own_loss import loss_if_any
from frostline.engine.precision_notes import describe
from frostline.errors import FormatError
from frostline.fast.frozen_weights import FrozenWeights
from frostline.fast.precision.calibration import Calibration
from frostline.fast.precision.fitting import Fit
from frostline.fast.precision.hardware import why_no_gain
from frostline.fast.precision.observer import Observer
from frostline.plan.planner import Plan, Planner
from frostline.tensors.parts import tensor_leaves

FORMAT = 1
"""The version of the state. A change to what a calibration means must raise it."""
_MOST_LOSS_ERROR = 0.03
_MOST_OUTPUT_ERROR = 0.2  # Its square, 4%, is what such noise adds to a squared loss.
_SHARES_TRIED = 1, 0.75, 0.5, 0.25
_NOT_CALLED, _TOTAL_ERROR = "not called as a plain layer", "the model's error"
_VECTORS = "smoothing", "mean"

Pass = Callable[[bool], Any]
"""It returns the batch's outputs, with or without the fast path, and changes nothing."""


class PrecisionDecisions:
    """Knows each weight by its first name. Without `weights`, the fast path is off."""

    def __init__(self, planner: Planner, weights: FrozenWeights | None) -> None:
        self._planner, self._weights = planner, weights
        refs = {name: planner.model_index.refs[name] for name in planner.precisions}
        layers = [n for n, ref in refs.items() if ref.role == "weight" and ref.tensor.ndim > 1]
        layers.sort(key=planner.model_index.name_index.names.__getitem__)
        firsts = {id(refs[name].tensor): name for name in reversed(layers)}
        self._parameters = {n: refs[n].tensor for n in layers if firsts[id(refs[n].tensor)] == n}
        self._fits: dict[str, Fit] = {}
        self._kept: dict[str, str] = {}
        self._error: tuple[str, float] | None = None
        self._decided_for: Plan | None = None
        self._refusals: dict[str, str] = {}
        self._unannounced: list[str] | None = None
        self._is_suspended = False
        self._is_shared = True
        """Whether other processes have been offered all that was decided here."""
        self._loss_of: Callable[[Any], Any] = loss_if_any
        self.note: Callable[[str], None] = lambda text: print(text, file=sys.stderr, flush=True)

    @property
    def is_in_force(self) -> bool:
        return bool(self._weights and self._weights.calibrations)

    def is_due(self, plan: Plan) -> bool:
        return (
            bool(self._planner.precisions)
            and plan is not self._decided_for
            and not self._is_suspended
        )

    def decide(self, plan: Plan, run: Pass, mask: Tensor | None) -> None:
        """Decide for the layers that are frozen and have no decision yet."""
        refusals, wanted = self._refusals, self._undecided(plan)
        if wanted:
            with self.suspended(), Observer(self._by_id(wanted), mask) as observer:
                exact = run(False)
            observer.finish()
            names = {id(self._parameters[name]): name for name in wanted}
            fits = {names[key]: fit for key, fit in observer.fits.items()}
            self._kept |= {
                n: observer.kept.get(k, _NOT_CALLED) for k, n in names.items() if n not in fits
            }
            self._keep_within_error(fits, exact, run)
            self._drop_copies(fits.keys() - self._fits.keys())
            self._is_shared = False
        self._decided_for = plan
        if wanted or refusals != self._refusals:
            self._unannounced = [name for name in wanted if name in self._fits]
            if self._weights:
                self._weights.lowered -= self._by_id(wanted).keys()

    def announce(self, is_printed: bool) -> dict[str, Any] | None:
        """Say and return what was newly decided. Call this after the pass itself, when it is known
        which layers that reached."""
        if self._unannounced is None:
            return None
        reached = self._weights.lowered if self._weights else ()
        missed = [n for n in self._unannounced if id(self._parameters[n]) not in reached]
        self._unannounced, facts = None, self.facts()
        if is_printed:
            self.note(describe(facts, len(missed)))
        return facts

    @contextmanager
    def judged_by(self, loss_of: Callable[[Any], Tensor]) -> Iterator[None]:
        """Surround a pass whose loss the caller will compute from the outputs in this way."""
        self._loss_of = loss_of
        try:
            yield
        finally:
            self._loss_of = loss_if_any

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Compute every layer in its own precision."""
        before, self._is_suspended = self._is_suspended, True
        self._apply()
        try:
            yield
        finally:
            self._is_suspended = before
            self._apply()

    def facts(self, plan: Plan | None = None) -> dict[str, Any]:
        """Return the decisions as plain values, or with a `plan` those for what it freezes."""
        layers, kept = dict[str, Any](), dict[str, Any]()
        usable = self._usable(refusals := self.refusals())
        for name in self._parameters:
            if plan is not None and name not in plan.frozen:
                continue
            if name in usable:
                layers.setdefault(usable[name].precision, []).append(name)
            elif name in self._kept and (
                self._kept[name] != _NOT_CALLED or name.endswith("weight")
            ):
                kept.setdefault(self._kept[name], []).append(name)
        error = self._error and {"of": self._error[0], "share": float(f"{self._error[1]:.3g}")}
        return {"layers": layers, "kept": kept, "refused": refusals, "error": error}

    def state(self) -> dict[str, Tensor]:
        """Return all decisions as tensors. `decisions` holds the bytes of a JSON text."""
        if not (self._fits or self._kept):
            return {}
        tensors, places, shared = dict[str, Tensor](), dict[int, int](), list[Any]()
        for calibration, _ in self._fits.values():
            if places.setdefault(id(calibration), len(shared)) == len(shared):
                fields = {k: v for k, v in vars(calibration).items() if k != "digest"}
                vectors = {key: fields.pop(key) for key in _VECTORS}
                tensors |= {f"{len(shared)}/{k}": v for k, v in vectors.items() if v is not None}
                shared.append(fields)
        fits = {name: [places[id(fit[0])], fit.error] for name, fit in self._fits.items()}
        about = {"format": FORMAT, "calibrations": shared, "layers": fits, "asked": self._asked()}
        text = json.dumps(about | {"kept": self._kept, "error": self._error})
        return tensors | {
            "decisions": torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take these decisions in place of all others, as far as the rules still ask for them."""
        self._fits, self._kept, self._error, self._decided_for = {}, {}, None, None
        if about := _about(state):
            shared = []
            for number, fields in enumerate(about["calibrations"]):
                keys = [key for key in _VECTORS if f"{number}/{key}" in state]
                shared.append(
                    Calibration(**fields | {k: state[f"{number}/{k}"].clone() for k in keys})
                )
            now = self._asked().items()
            asked = {name for name, precision in now if about["asked"].get(name) == precision}
            fits = {name: Fit(shared[n], error) for name, (n, error) in about["layers"].items()}
            self._fits = {n: f for n, f in fits.items() if n in asked}
            self._kept = {name: why for name, why in about["kept"].items() if name in asked}
            self._error = about["error"] and tuple(about["error"])
        self._is_shared = True
        self._drop_copies(self._parameters)
        self._apply()

    def offer(self) -> dict[str, str]:
        """Return what other processes must hear at the end of an update, if anything."""
        if self._is_shared:
            return {}
        self._is_shared = True
        return {"precision": b64encode(save(self.state())).decode()}

    def adopt(self, messages: Iterable[Mapping[str, Any]]) -> None:
        """Take the decisions of the lowest rank that has new ones, as every rank does."""
        if offered := next((m["precision"] for m in messages if "precision" in m), None):
            self.restore(load(b64decode(offered)))

    def refusals(self) -> dict[str, str]:
        """Return why each precision that the rules ask for is not used here, if it is not."""
        kinds = {(precision, self._parameters[n].device) for n, precision in self._asked().items()}
        why_off = "" if self._weights else "it is part of the fast path, which is off"
        found = {
            precision: why_off or why_no_gain(precision, device) for precision, device in kinds
        }
        return {precision: why for precision, why in sorted(found.items()) if why}

    def _asked(self) -> dict[str, str]:
        return {name: self._planner.precisions[name].precision for name in self._parameters}

    def _usable(self, refusals: Mapping[str, str]) -> dict[str, Calibration]:
        """Return the calibrations that this hardware gains by. They may come from another."""
        asked, is_slower = self._asked(), cache(why_no_gain)
        return {
            name: calibration
            for name, (calibration, _) in self._fits.items()
            if asked[name] not in refusals
            if not is_slower(calibration.precision, self._parameters[name].device)
        }

    def _undecided(self, plan: Plan) -> dict[str, str]:
        self._refusals = self.refusals()
        self._apply()
        return {
            name: precision
            for name, precision in self._asked().items()
            if name in plan.frozen and precision not in self._refusals
            if name not in self._fits and name not in self._kept
        }

    def _keep_within_error(self, fits: dict[str, Fit], exact: Any, run: Pass) -> None:
        """Add as many of these layers as leave the model's error small, the most accurate first."""
        ranked, before = sorted(fits, key=lambda name: fits[name].error), self._fits
        for count in dict.fromkeys(round(share * len(ranked)) for share in _SHARES_TRIED):
            if not count:
                break
            self._fits = before | {name: fits[name] for name in ranked[:count]}
            self._apply()
            kind, error = self._measure(exact, run(True))
            if error is None or error <= (
                _MOST_LOSS_ERROR if kind == "loss" else _MOST_OUTPUT_ERROR
            ):
                self._error = None if error is None else (kind, error)
                self._kept |= dict.fromkeys(ranked[count:], _TOTAL_ERROR)
                return
        self._fits = before
        self._kept |= dict.fromkeys(ranked, _TOTAL_ERROR)
        self._apply()

    @torch.no_grad()
    def _measure(self, exact: Any, found: Any) -> tuple[str, float | None]:
        """Return the relative error of the loss if there is one, or else of the worst output.
        Outputs without a floating-point tensor give none."""
        with suppress(Exception):  # In evaluation mode a model may give outputs of another form.
            exact, found = map(self._loss_of, (exact, found))
        kind = "loss" if isinstance(exact, Tensor) and exact.numel() == 1 else "outputs"
        errors = []
        for ours, theirs in zip(_tensors_of(found), _tensors_of(exact), strict=False):
            if theirs.is_floating_point() and ours.shape == theirs.shape:
                is_known = theirs.isfinite()
                gap = (ours.float() - theirs.float())[is_known].norm()
                error = gap / theirs.float()[is_known].norm().clamp_min(1e-30)
                errors.append(float(error.nan_to_num(torch.inf)))
        return kind, max(errors, default=None)

    def _drop_copies(self, names: Iterable[str]) -> None:
        if self._weights:
            self._weights.forget({id(self._parameters[name]) for name in names})

    def _by_id(self, named: Mapping[str, Any]) -> dict[int, Any]:
        return {id(self._parameters[name]): value for name, value in named.items()}

    def _apply(self) -> None:
        if self._weights:
            usable = {} if self._is_suspended else self._usable(self._refusals)
            self._weights.calibrations = self._by_id(usable)


def require_readable(state: Mapping[str, Tensor], path: Path) -> None:
    """Refuse a state of a later release. Deciding anew would change what the model computes."""
    if (found := _about(state).get("format", FORMAT)) != FORMAT:
        raise FormatError(
            f"{path}: its decisions on precision are in format {found}, which is newer than this "
            f"frostline, which reads up to format {FORMAT}. Upgrade frostline."
        )


def _about(state: Mapping[str, Tensor]) -> Any:
    return json.loads(bytes(state["decisions"].tolist())) if state else {}


def _tensors_of(outputs: Any) -> list[Tensor]:
    """Return the tensors among the outputs, and among the attributes of any object there."""
    leaves = tree_leaves(outputs)
    return tensor_leaves(
        [v if isinstance(v, Tensor) else getattr(v, "__dict__", None) for v in leaves]
    )
