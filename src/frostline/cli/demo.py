"""The command `demo`: pretrain a detector, fine-tune it with its trunk frozen, and prove that."""

import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median

import torch

from frostline.cli.darknet_training import partial
from frostline.cli.diff import diff
from frostline.cli.output import Output, note
from frostline.cli.train import train
from frostline.cli.verify import verify
from frostline.codecs.columns import table
from frostline.codecs.files import writing
from frostline.data.shapes import SIDE, draw_set
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.run.config import TrainConfig
from frostline.run.lock import require_usable
from frostline.sources.darknet.rules import rules
from frostline.sources.loading import load
from frostline.tasks import heads

_FIRST_TASK, _SECOND_TASK = ("disc", "square", "triangle", "diamond"), ("cross", "hourglass")
# The trunk is in the style of MobileNet. Each layer has its filters, size, stride and groups.
_TRUNK = (
    (8, 3, 2, 1),
    *((32, 1, 1, 1), (32, 3, 1, 32), (8, 1, 1, 1)),
    *((32, 1, 1, 1), (32, 3, 2, 32), (16, 1, 1, 1)),
    *((48, 1, 1, 1), (48, 3, 2, 48), (24, 1, 1, 1)),
    *((64, 1, 1, 1), (64, 3, 2, 64), (48, 1, 1, 1)),
    *((48, 3, 1, 48), (48, 1, 1, 1)),
)
_LAYERS = f"0..{len(_TRUNK) - 1}"
_BATCH, _PRETRAINING, _FINE_TUNING, _TIMED_ROUNDS = 16, 240, 200, 21


def demo(out: Path | None, device: str) -> Output:
    """Work from the demo's own folder, since Darknet's paths start from the working directory,
    where the user may have a train.txt too."""
    choose_device(device)
    if out is not None:
        require_usable(out, resume=False)
        with writing(out):
            (out := out.absolute()).mkdir(parents=True, exist_ok=True)
        with chdir(out):
            return _demo(out, device)
    with tempfile.TemporaryDirectory(prefix="frostline-demo-") as folder, chdir(folder):
        outcome = _demo(Path(folder), device)
    hint = "\nTo keep the data and the runs: frostline demo --out DIR"
    return Output(outcome.text + hint, outcome.data, outcome.ok)


def _demo(folder: Path, device: str) -> Output:
    note(f"1/4 Drawing two tasks: {', '.join(_FIRST_TASK)}; then {', '.join(_SECOND_TASK)}.")
    first = draw_set(folder / "first", _FIRST_TASK, train=600, valid=60, seed=1)
    second = draw_set(folder / "second", _SECOND_TASK, train=120, valid=100, seed=2)
    whole, frozen = folder / "pretrain.cfg", folder / "finetune.cfg"
    whole.write_text(_cfg(len(_FIRST_TASK), _PRETRAINING, freeze=False))
    frozen.write_text(_cfg(len(_SECOND_TASK), _FINE_TUNING, freeze=True))

    note("\n2/4 Training the whole network on the first task.")
    before = train(TrainConfig(net=whole, data=first, out=folder / "pretrain", device=device))
    trunk = folder / f"pretrain.conv.{len(_TRUNK)}"
    partial(whole, folder / "pretrain" / "final.weights", trunk, len(_TRUNK))

    note("\n3/4 Fine-tuning on the second task, with the trunk frozen.")
    after = train(
        TrainConfig(net=frozen, data=second, weights=trunk, out=folder / "run", device=device)
    )
    proof = verify(folder / "run")
    bytes_kept = diff(trunk, folder / "run" / "final.weights", frozen, [_LAYERS])

    note("\n4/4 Timing one update, in turns with plain PyTorch.\n")
    seconds = _time_updates(frozen, trunk, choose_device(device))
    ours = seconds["frostline, trunk frozen"]
    speeds = [(f"  {k}", f"{1000 * s:.1f} ms", f"{s / ours:.2f}x") for k, s in seconds.items()]
    speedup = seconds["plain PyTorch, trunk frozen"] / ours
    text = (
        f"Score: mAP@0.5 {after.data['map50']:.3f} on the second task, with layers {_LAYERS} "
        f"frozen (first task: {before.data['map50']:.3f}).\n\n"
        f"Proof: {proof.text}\n"
        f"Compared with the pretrained file. {bytes_kept.text.splitlines()[-1]}\n\n"
        f"Speed-up: {speedup:.2f}x plain PyTorch with the same layers frozen. One update takes\n"
        f"{table(speeds, '<>>')}\n"
    )
    facts = {"map50": after.data["map50"], "verified": proof.ok, "speedup": speedup}
    return Output(text, facts | {"seconds": seconds}, proof.ok and bytes_kept.ok)


def _cfg(classes: int, updates: int, freeze: bool) -> str:
    def conv(filters: int, size: int, stride: int, groups: int) -> str:
        geometry = f"filters={filters} size={size} stride={stride} groups={groups} pad=1"
        return f"[convolutional] {geometry} batch_normalize=1 activation=leaky"

    sections = [
        f"[net] width={SIDE} height={SIDE} channels=3 batch={_BATCH} max_batches={updates} "
        "learning_rate=0.01 burn_in=20 policy=sgdr decay=0.0005 exposure=1.2",
        *(conv(*layer) for layer in _TRUNK),
        conv(32, 3, 1, 1),
        f"[convolutional] filters={5 + classes} size=1 activation=linear",
        f"[yolo] classes={classes} num=1 anchors=40,40 jitter=0.1 ignore_thresh=0.7",
    ]
    sections[len(_TRUNK)] += " stopbackward=1" if freeze else ""
    return "\n\n".join(section.replace(" ", "\n") for section in sections) + "\n"


def _time_updates(cfg: Path, weights: Path, device: torch.device) -> dict[str, float]:
    """Return each contender's median seconds for an update on one batch, without loading."""
    images = torch.rand(_BATCH, 3, SIDE, SIDE, device=device)
    labels = torch.tensor([[image, 0, 0.5, 0.5, 0.3, 0.3] for image in range(_BATCH)])
    truth = heads.DetectionTargets(labels, (SIDE, SIDE), seen=0)

    def plain(frozen_layers: int) -> Callable[[], None]:
        network = load(cfg, weights).to(device).train()
        for layer in list(network.children())[:frozen_layers]:
            layer.requires_grad_(False).eval()
        optimizer = torch.optim.SGD(network.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4)

        def update() -> None:
            raw = network(images, outputs=network.head_inputs)
            heads.loss(network.heads, [raw], truth).backward()
            optimizer.step()
            optimizer.zero_grad()

        return update

    network = load(cfg, weights)
    engine = Engine(network, rules(network), device=device)

    def ours() -> None:
        raw = engine(images, outputs=network.head_inputs)
        engine.backward(heads.loss(network.heads, [raw], truth))
        engine.step()

    contenders = {
        "plain PyTorch, all layers train": plain(0),
        "plain PyTorch, trunk frozen": plain(len(_TRUNK)),
        "frostline, trunk frozen": ours,
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + _TIMED_ROUNDS):
        for name, update in contenders.items():
            started = time.perf_counter()
            update()
            if device.type != "cpu":
                torch.empty(1, device=device).cpu()  # A copy waits for the device's queued work.
            times[name].append(time.perf_counter() - started)
    return {name: median(seconds[1:]) for name, seconds in times.items()}
