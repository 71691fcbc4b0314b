"""Declare Darknet's own command lines. As there, every action takes all of a command's flags."""

import re
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from frostline.cli.options import Json, SpikeGuard, new_app
from frostline.errors import PlanError, nearest

_app = new_app()


class DetectorAction(StrEnum):
    train = "train"
    test = "test"
    map = "map"


class ClassifierAction(StrEnum):
    train = "train"
    valid = "valid"
    predict = "predict"


Data = Annotated[Path, typer.Argument(metavar="DATA", help="A .data file.")]
Cfg = Annotated[Path, typer.Argument(metavar="CFG", help="A .cfg.")]
Weights = Annotated[
    Path | None, typer.Argument(metavar="WEIGHTS", help="Only training can do without.")
]
Image = Annotated[
    Path | None,
    typer.Argument(metavar="IMAGE", help="Without one, paths are read from standard input."),
]
Clear = Annotated[bool, typer.Option("-clear", "--clear", help="Start the schedule at 0.")]
DontShow = Annotated[bool, typer.Option("-dont_show", help="No window opens in any case.")]
Port = Annotated[int | None, typer.Option("-mjpeg_port", hidden=True)]
Gpus = Annotated[
    str | None, typer.Option("-gpus", "-i", metavar="N", help="The GPU to use, if there is any.")
]
NoGpu = Annotated[bool, typer.Option("-nogpu", help="Use the CPU.")]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**32 - 1, metavar="S", help="Seeds all randomness.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on with the latest run, momentum and all.")
]


@_app.command(no_args_is_help=True)
def detector(
    action: Annotated[DetectorAction, typer.Argument(metavar="ACTION")],
    data: Data,
    cfg: Cfg,
    weights: Weights = None,
    image: Image = None,
    clear: Clear = False,
    track: Annotated[
        bool, typer.Option("-map", help="Score the valid list while training; keep the best.")
    ] = False,
    thresh: Annotated[
        float, typer.Option("-thresh", min=0, max=1, metavar="T", help="Count scores above this.")
    ] = 0.25,
    iou_thresh: Annotated[
        float, typer.Option("-iou_thresh", min=0, max=1, metavar="T", help="The overlap for mAP.")
    ] = 0.5,
    points: Annotated[
        int,
        typer.Option("-points", min=0, max=10_001, metavar="N", help="Recalls for mAP; 0 is all."),
    ] = 0,
    ext_output: Annotated[bool, typer.Option("-ext_output", help="Print the boxes too.")] = False,
    out: Annotated[
        Path | None, typer.Option("-out", metavar="FILE", help="Write Darknet's JSON of a test.")
    ] = None,
    letter_box: Annotated[
        bool, typer.Option("-letter_box", help="Keep the images' proportions in test and map.")
    ] = False,
    dont_show: DontShow = False,
    port: Port = None,
    gpus: Gpus = None,
    no_gpu: NoGpu = False,
    resume: Resume = False,
    spike_guard: SpikeGuard = True,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a detector, try it on pictures, or score it, as `darknet detector` does."""
    from frostline.tasks.detection import MapSettings

    if points == 1:
        raise typer.BadParameter("give 0, or at least 2.", param_hint="-points")
    _check_arguments(action, weights, image, port)
    device, settings = _device(gpus, no_gpu), MapSettings(iou_thresh, points)
    if action == "train":
        from frostline.cli.darknet_training import train
        from frostline.run.config import TrainConfig

        config = TrainConfig(net=cfg, data=data, weights=weights, clear=clear, seed=seed)
        config = replace(config, device=device, resume=resume, spike_guard=spike_guard)
        train("detector", config, track, settings).show(as_json)
        return
    from frostline.cli.darknet_inference import InferenceSession

    session = InferenceSession("detector", data, cfg, weights, device, as_json)
    if letter_box:
        session.keep_proportions()
    if action == "test":
        session.test(image, thresh, ext_output, out)
    else:
        session.mean_ap(replace(settings, thresh=thresh, as_darknet=True))


@_app.command(no_args_is_help=True)
def classifier(
    action: Annotated[ClassifierAction, typer.Argument(metavar="ACTION")],
    data: Data,
    cfg: Cfg,
    weights: Weights = None,
    image: Image = None,
    clear: Clear = False,
    track: Annotated[
        bool,
        typer.Option("-topk", "-map", help="Score the valid list while training; keep the best."),
    ] = False,
    top: Annotated[
        int | None,
        typer.Option("-t", min=1, metavar="N", help="So many classes, not the .data file's top."),
    ] = None,
    dont_show: DontShow = False,
    port: Port = None,
    gpus: Gpus = None,
    no_gpu: NoGpu = False,
    resume: Resume = False,
    spike_guard: SpikeGuard = True,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Train a classifier, score it, or try it on pictures, as `darknet classifier` does."""
    _check_arguments(action, weights, image, port)
    device = _device(gpus, no_gpu)
    if action == "train":
        from frostline.cli.darknet_training import train
        from frostline.run.config import TrainConfig

        config = TrainConfig(net=cfg, data=data, weights=weights, clear=clear, seed=seed)
        config = replace(config, device=device, resume=resume, spike_guard=spike_guard)
        train("classifier", config, track).show(as_json)
        return
    from frostline.cli.darknet_inference import InferenceSession

    session = InferenceSession("classifier", data, cfg, weights, device, as_json)
    if action == "valid":
        session.valid(top)
    else:
        session.predict(image, top)


@_app.command(no_args_is_help=True)
def partial(
    cfg: Cfg,
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="The file to cut.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="As in yolov4-tiny.conv.29.")],
    layers: Annotated[int, typer.Argument(metavar="N", min=1, help="Keep layers 0 to N - 1.")],
    as_json: Json = False,
) -> None:
    """Cut the first layers out of a weights file, as `darknet partial` does."""
    from frostline.cli.darknet_training import partial

    partial(cfg, weights, out, layers).show(as_json)


def _device(gpus: str | None, no_gpu: bool) -> str:
    """Return the device. Without a GPU its number is ignored, as by Darknet's CPU build."""
    from frostline.engine.devices import choose_device

    if no_gpu or gpus == "-1" or (kind := choose_device("auto").type) == "cpu":
        return "cpu"
    if gpus and not gpus.isdecimal():
        several = "give one number. For several GPUs, use `frostline train --processes N`."
        raise typer.BadParameter(several, param_hint="-gpus")
    return f"{kind}:{gpus}" if gpus else "auto"


def _check_arguments(
    action: str, weights: Path | None, image: Path | None, port: int | None
) -> None:
    if weights is None and action != "train":
        raise typer.BadParameter(f"{action} needs a weights file.", param_hint="WEIGHTS")
    if image is not None and action not in ("test", "predict"):
        raise typer.BadParameter(f"{action} takes none, but got {image}.", param_hint="IMAGE")
    if port is not None:
        typer.echo("warning: -mjpeg_port is ignored: no chart is served.", err=True)


def main(arguments: list[str]) -> None:
    """Run a command. Refuse an unknown flag here, since the parser would take it for letters."""
    group: Any = typer.main.get_command(_app)
    known = [
        flag
        for option in group.commands[arguments[0]].params
        for flag in (*option.opts, *option.secondary_opts)
    ]
    flags = ["-h", "--help", *(flag for flag in known if flag.startswith("-"))]
    for word in arguments:
        if re.fullmatch(r"-+[A-Za-z][\w-]*", word) and word not in flags:
            raise PlanError(f"{arguments[0]} has no flag {word}. Nearest: {nearest(word, flags)}.")
    _app(arguments, prog_name="frostline")
