"""Find the part of a pretrained model that trains with its head, if a recipe freezes nothing."""

from collections import Counter

from frostline.plan.model_index import lineage
from frostline.recipes.model import PreparedModel, trace_calls

_LARGEST_STAGE, _THAWED, _THAWED_FOR_TEXTS = 0.4, 0.27, 0.35
"""These are shares of the model's tensors. By values, a convolutional net's last stage would be
most of it."""


def last_stage(prepared: PreparedModel) -> list[str]:
    """Return the last modules before the head, in the order of their calls, that hold about a
    quarter of the tensors, or a third of a text model's."""
    module, head = prepared.model.module, set(prepared.model.head)
    body = [name for name, _ in module.named_parameters() if head.isdisjoint(lineage(name))]
    sizes = Counter(outer for name in body for outer in list(lineage(name))[1:] if outer)
    parents = {outer for name in (*head, *sizes) for outer in list(lineage(name))[1:]}
    around_head = {outer for name in head for outer in lineage(name)}
    too_large = {n for n, size in sizes.items() if size > _LARGEST_STAGE * len(body)} & parents
    stages: dict[str, None] = {}
    for called in trace_calls(module, prepared.example)[1]:
        inward = (
            n for n in reversed(list(lineage(called))) if n and n not in too_large | around_head
        )
        if (stage := next(inward, "")) in sizes:
            stages.setdefault(stage)
    chosen: list[str] = []
    share = _THAWED_FOR_TEXTS if prepared.collator.tokens else _THAWED
    for stage in reversed(stages):
        held = sum(sizes[name] for name in chosen)
        is_real = any(p.ndim > 1 for n in chosen for p in module.get_submodule(n).parameters())
        if is_real and held + sizes[stage] > share * len(body):
            return chosen
        chosen.insert(0, stage)
    return []
