"""Hold `blocks`, `last` and `upto` against the autograd graph of a real forward pass.

    python -m scripts.check_blocks transformers [KIND…]
    python -m scripts.check_blocks timm [NAME…]
    python -m scripts.check_blocks torchvision [NAME…]
    python -m scripts.check_blocks files NET.cfg NET.prototxt …

Without names it takes every kind of transformers, or one model of each family.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable

import torch

import frostline as fl
from tests.plan.real_flow import disagreements

Case = tuple[torch.nn.Module, Callable[[], object]]


def from_transformers(kind: str) -> Case:
    import transformers as hf

    from tests.architectures.building import tiny
    from tests.architectures.losses import heads_of

    model, batch = tiny(kind, next(iter(heads_of(kind)), hf.AutoModel))
    return model.eval(), lambda: model(**batch)


def from_timm(name: str) -> Case:
    import timm

    with torch.device("meta"):
        model = timm.create_model(name).eval()
        return model, lambda: model(
            torch.empty(1, *model.pretrained_cfg["input_size"], device="meta")
        )


def from_torchvision(name: str) -> Case:
    from torchvision import models

    with torch.device("meta"):
        model = models.get_model(name)
    side = 299 if "inception" in name else 224
    return model, lambda: model(torch.empty(2, 3, side, side, device="meta"))


def from_file(path: str) -> Case:
    model = fl.load(path).eval()
    inputs = {name: torch.zeros(1, *shape) for name, shape in model.input_shapes.items()}
    return model, lambda: model(**inputs)


def every(library: str) -> list[str]:
    if library == "transformers":
        from tests.architectures.building import kinds

        return kinds()
    if library == "timm":
        import timm

        return [
            names[0] for family in timm.list_modules() if (names := timm.list_models(module=family))
        ]
    from torchvision import models

    return list({name[:6]: name for name in reversed(models.list_models(models))}.values())


def main(library: str, *names: str) -> None:
    makers = {"transformers": from_transformers, "timm": from_timm, "torchvision": from_torchvision}
    counts = Counter()
    if torch.version.cuda is None:  # PyPI's torchvision expects these beside a CPU build of torch.
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    for name in names or every(library):
        try:
            model, run = makers.get(library, from_file)(name)
            run()
        except Exception as cause:
            verdict, found = "cannot be run", [repr(cause)[:100]]
        else:
            try:
                found = list(disagreements(model.requires_grad_(), run))
            except Exception as cause:
                found = [repr(cause)[:200]]
            verdict = "differs" if found else "agrees"
        counts[verdict] += 1
        print(f"{name} {verdict}", *found, sep="\n    ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
