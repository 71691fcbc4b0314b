"""Read a recipe's tables as rules, each with the keys of its Python rule and `select`.

Reading a table checks its keys and types without a model, so a mistake shows before any download.
"""

import re
from collections.abc import Callable
from typing import Any

from frostline.codecs.error_list import ErrorList
from frostline.plan import optimizers, presets, selector_syntax, update_rules
from frostline.plan.adaptive_rules import FreezeSettled, SampleBlocks
from frostline.plan.forward_rules import AddDropBlock, StochasticDepth, StopGradient
from frostline.plan.model_index import NameIndex
from frostline.plan.phases import Phase
from frostline.plan.rules import Freeze, Optimize, Rule, Rules, flatten, with_origin
from frostline.plan.selectors import Selector, any_of
from frostline.plan.stages import with_stages
from frostline.recipes.document import Table
from frostline.recipes.lengths import RunLength
from frostline.recipes.schedules import rate
from frostline.sources.user_code import keywords_of, takes_any_keyword

FREEZING_KINDS = (
    "freeze",
    "thaw_top_down",
    "freeze_bottom_up",
    "freeze_settled",
    "sample_blocks",
    "only_norms",
    "only_biases",
    "phase",
)
"""With any of these, a recipe has its own plan of what trains."""
KINDS: dict[str, Callable[..., Rules]] = {
    "freeze": Freeze,
    "thaw_top_down": presets.thaw_top_down,
    "freeze_bottom_up": presets.freeze_bottom_up,
    "freeze_settled": FreezeSettled,
    "sample_blocks": SampleBlocks,
    "only_norms": presets.only_norms,
    "only_biases": presets.only_biases,
    "optimize": Optimize,
    "multiply": update_rules.Multiply,
    "layerwise_decay": presets.layerwise_decay,
    "on_thaw": update_rules.OnThaw,
    "clip": update_rules.Clip,
    "ema": update_rules.EMA,
    "loss_scale": update_rules.LossScale,
    "stop_gradient": StopGradient,
    "stochastic_depth": StochasticDepth,
    "dropblock": AddDropBlock,
    "phase": Phase,
}
OPTIMIZERS = {
    name: getattr(optimizers, name)
    for name in ("SGD", "Adam", "AdamW", "RMSProp", "AdaGrad", "AdaDelta", "YellowFin")
}
_SELECT_ALL = ("optimize", "on_thaw", "clip", "ema", "stochastic_depth")
"""The `select` of these is "*" unless it is given."""
_BY_BLOCKS = ("thaw_top_down", "freeze_bottom_up", "freeze_settled", "layerwise_decay")
"""Without a `select`, these take the model's blocks."""
_PRESETS = [function for function in KINDS.values() if function.__module__ == presets.__name__]
_WITH_LISTS = (Freeze, FreezeSettled, *_PRESETS)
_LENGTHS = ("since", "until", "every", "warmup_steps", "ramp_steps", "growth_interval")
_ROWS = re.compile(r"(\d{1,12})\.\.(\d{1,12})")

Maker = Callable[[], Rules]


class RuleReader:
    def __init__(self, length: RunLength, name_index: NameIndex | None = None) -> None:
        """With a `name_index`, a selector that matches nothing is refused at its line."""
        self._length, self._name_index = length, name_index

    def rules(self, holder: Table) -> list[Rule]:
        return [rule for make in self.check(holder) for rule in flatten(make())]

    def check(self, holder: Table) -> list[Maker]:
        errors, makers = ErrorList(), []
        for kind in KINDS:
            with errors.catching():
                for table in holder.tables(kind):
                    with errors.catching():
                        makers.append(self._blamed(table, self._read(kind, table)))
        errors.require_none()
        return makers

    def _read(self, kind: str, table: Table) -> Maker:
        if kind == "optimize":
            return self._optimize(table)
        if kind == "phase":
            return self._phase(table)
        function = KINDS[kind]
        keys = [key for key in keywords_of(function) if key != "selector"]
        selects = kind not in ("loss_scale", "sample_blocks")
        table.require_known(["select"] * selects + keys + ["schedule"] * (kind == "dropblock"))
        default = ("*",) if kind in _SELECT_ALL else () if kind.startswith("only") else None
        by_blocks = kind in _BY_BLOCKS and "select" not in table
        chosen = self._selectors(table, "select", default) if selects and not by_blocks else []
        first = chosen if function in _WITH_LISTS or not selects else [any_of(chosen)]
        given: dict[str, Any] = {k: self._length.updates(table, k) for k in _LENGTHS if k in table}
        given |= {"rows": _rows(table)} if "rows" in table else {}
        later: dict[str, Callable[[], Any]] = {}
        if "when" in table:
            later["when"] = lambda: table.function("when")
        if kind == "dropblock":
            later["rate"] = rate(table, table.get("rate", float), self._length)
        given |= table.arguments(function, ["selector", *given, *later])
        return lambda: function(*first, **given, **{key: make() for key, make in later.items()})

    def _optimize(self, table: Table) -> Maker:
        """Read an optimizer. One that is not ours takes any keys, and checks them itself."""
        ours = ("select", "optimizer", "schedule")
        is_other = ":" in table.get("optimizer", str, "")
        if "optimizer" not in table:
            table.require_known({*ours, *(k for o in OPTIMIZERS.values() for k in keywords_of(o))})
        method = optimizers.Optimizer if is_other else table.choice("optimizer", OPTIMIZERS)
        if not is_other:
            table.require_known([*ours, *keywords_of(method)])
        selector = any_of(self._selectors(table, "select", ("*",)))
        usual = [] if is_other else [keywords_of(method)["lr"].default]
        lr = rate(table, table.get("lr", float, *usual), self._length)
        parts = [key for key in ("decay_on", "l1_on") if key in table]
        given: dict[str, Any] = {key: any_of(self._selectors(table, key)) for key in parts}
        given |= table.arguments(method, ["lr", *given])
        if not is_other:
            return lambda: Optimize(selector, method(lr(), **given))
        given = dict(table.without(*ours, "lr").values) | given

        def make() -> Rule:
            other = table.function("optimizer")
            if isinstance(other, type) and not takes_any_keyword(other):
                table.require_known([*ours, *keywords_of(method), *keywords_of(other)])
            return Optimize(selector, optimizers.Torch(other, lr(), **given))

        return make

    def _phase(self, table: Table) -> Maker:
        """Read a phase. Its `loss` and `updates` are for the loop, and no part of the rule."""
        table.require_known(["name", "train", "loss", "updates", *KINDS])
        name, trained = table.get("name", str), self._selectors(table, "train")
        makers = self.check(table)
        return lambda: Phase(name, trained, [make() for make in makers])

    def _selectors(
        self, table: Table, key: str, default: tuple[str, ...] | None = None
    ) -> list[Selector]:
        kind = str | int | tuple[str | int, ...]
        given = table.get(key, kind) if default is None else table.get(key, kind, default)
        if given == () != default:
            raise table.error(key, f"{key} is empty. Name something, or remove this table.")
        with table.blaming(key):
            each = given if isinstance(given, tuple) else [given]
            chosen = [selector_syntax.parse(str(one)) for one in each]
            if self._name_index is not None:
                for selector in chosen:
                    selector.resolve(self._name_index)
        return chosen

    def _blamed(self, table: Table, make: Maker) -> Maker:
        def made() -> Rules:
            with table.blaming():
                names = self._name_index
                rules = flatten(make()) if names is None else with_stages(make(), names)
            where = table.where().rpartition("/")[2]
            return [with_origin(r, where) if isinstance(r, Freeze) else r for r in rules]

        return made


def _rows(table: Table) -> Any:
    given = table.get("rows", tuple[int, ...] | str)
    if not isinstance(given, str):
        return list(given)
    if not (ends := _ROWS.fullmatch(given)):
        raise table.error("rows", 'rows should be a list of numbers, or a range such as "0..99".')
    return slice(int(ends[1]), int(ends[2]) + 1)
