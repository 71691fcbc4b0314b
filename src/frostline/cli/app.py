"""Declare the commands and their options. Each imports its work when run, so --help is quick."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from frostline import __version__
from frostline.cli.options import (
    Data,
    Device,
    Fast,
    FreezeOption,
    FrozenPrecisionOption,
    InputColumns,
    Json,
    Net,
    Run,
    Seed,
    Settings,
    SpikeGuard,
    Start,
    TargetColumn,
    TaskOption,
    Trained,
    Valid,
    Weights,
    new_app,
    selectors,
)
from frostline.cli.output import reporting
from frostline.cli.processes import end_with_launcher, is_launched, launch

if TYPE_CHECKING:
    from frostline.run.config import TrainConfig

app = new_app(
    help="Fine-tune networks so that frozen means frozen, and prove it.",
    epilog="The commands detector, classifier and partial take Darknet's own command lines.",
    no_args_is_help=True,
)


def _version(asked: bool) -> None:
    if asked:
        print(f"frostline {__version__}")
        raise typer.Exit


def _config(
    net: Path,
    data: Data,
    valid: Valid,
    task: TaskOption,
    inputs: InputColumns,
    target: TargetColumn,
    settings: Settings,
) -> "TrainConfig":
    """Take the options that all commands on a model and its data have."""
    from frostline.run.config import TrainConfig

    config = TrainConfig(net=net, data=data, valid=valid, task=task, target=target)
    return replace(config, inputs=inputs or (), settings=settings or ())


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the data and runs in this new folder.")
    ] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Run the main job on generated data, with no download."""
    from frostline.cli.demo import demo

    demo(out, device).show(as_json)


@app.command()
def init(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL", help="timm:NAME, hf:NAME, module:function, a .cfg or a .prototxt."
        ),
    ],
    data: Data = None,
    valid: Valid = None,
    task: TaskOption = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    weights: Start = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recipe.")] = Path("recipe.toml"),
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Write a commented recipe for a model and its data."""
    from frostline.cli.planning import init

    config = _config(model, data, valid, task, inputs, target, settings)
    init(replace(config, weights=weights), out).show(as_json)


@app.command()
def train(
    context: typer.Context,
    net: Net,
    data: Data = None,
    valid: Valid = None,
    task: TaskOption = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    weights: Start = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A folder for the run.")] = Path("run"),
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Stop after N updates; the schedule stays as it is."),
    ] = None,
    freeze: FreezeOption = None,
    settings: Settings = None,
    clear: Annotated[
        bool,
        typer.Option("--clear", help="Start the schedule at 0, whatever the weights have seen."),
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last whole checkpoint in DIR, if any.")
    ] = False,
    checkpoint_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Updates between checkpoints.")
    ] = None,
    validate_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also score every N updates.")
    ] = None,
    processes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Share each update among N processes.")
    ] = 1,
    cache: Annotated[
        str | None,
        typer.Option(metavar="WHERE", help="For frozen features: auto, off, memory or a folder."),
    ] = None,
    cache_gb: Annotated[
        float | None, typer.Option(metavar="GB", help="The most that the cache may hold.")
    ] = None,
    cache_half: Annotated[
        bool, typer.Option("--cache-half", help="Cache in half precision, which is lossy.")
    ] = False,
    views: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Fix N augmentations an image, so the cache can hit."
        ),
    ] = None,
    frozen_precision: FrozenPrecisionOption = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Put what trains through torch.compile.")
    ] = False,
    shard: Annotated[
        bool, typer.Option("--shard", help="Give each process only a share of the weights.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write TensorBoard's events into DIR.")
    ] = False,
    spike_guard: SpikeGuard = True,
    seed: Seed = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Train a network, with a ledger of what is frozen."""
    if processes > 1 and not is_launched():
        launch(processes, context.obj, device)

    from frostline.cli.train import train

    config = replace(
        _config(net, data, valid, task, inputs, target, settings),
        weights=weights,
        out=out,
        steps=steps,
        freeze=selectors(freeze),
        clear=clear,
        resume=resume,
        checkpoint_every=checkpoint_every,
        validate_every=validate_every,
        cache=cache,
        cache_gb=cache_gb,
        cache_half=cache_half,
        views=views,
        frozen_precision=frozen_precision and frozen_precision.value,
        compile=compile,
        shard=shard,
        tensorboard=tensorboard,
        spike_guard=spike_guard,
        seed=seed,
        device=device,
        fast=fast,
    )
    train(config).show(as_json)


@app.command()
def sweep(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="As for train.")],
    data: Data = None,
    valid: Valid = None,
    task: TaskOption = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    weights: Start = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A folder for the recipe and the page.")
    ] = Path("sweep"),
    minutes: Annotated[
        float | None,
        typer.Option(metavar="M", help="The budget; by default under half the time of all plans."),
    ] = None,
    memory_gb: Annotated[
        float | None, typer.Option(metavar="GB", help="Skip the plans that need more than this.")
    ] = None,
    settings: Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the sweep in DIR, as is done by default.")
    ] = True,
    seed: Seed = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find out which layers to freeze, and write a recipe for that."""
    from frostline.cli.sweep import sweep

    config = replace(
        _config(model, data, valid, task, inputs, target, settings),
        weights=weights,
        out=out,
        seed=seed,
        device=device,
    )
    sweep(config, minutes, memory_gb).show(as_json)


@app.command("eval")
def evaluate(
    net: Trained,
    weights: Weights = None,
    data: Data = None,
    valid: Valid = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Score a network on its validation set, or on other data."""
    from frostline.cli.inference import evaluate
    from frostline.run.ledger_only import require_weights

    require_weights(net, weights)
    evaluate(net, weights, valid or data, device, fast, inputs or (), target).show(as_json)


@app.command()
def predict(
    context: typer.Context,
    net: Trained,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="IMAGE...", help="Pictures; or text files, folders or tables."),
    ] = None,
    texts: Annotated[
        list[str] | None,
        typer.Option("--text", metavar="TEXT", help="A text to predict on. May be repeated."),
    ] = None,
    inputs: InputColumns = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Cut texts to this many tokens.")
    ] = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Generate at most this many tokens.")
    ] = None,
    weights: Weights = None,
    names: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    thresh: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            metavar="T",
            show_default=False,
            help="Report scores above this: 0.25, but 0.5 for multilabel and 0 for tag.",
        ),
    ] = 0.25,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the pictures with their boxes here.")
    ] = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Apply a trained model to pictures or texts."""
    from frostline.cli.predict import predict
    from frostline.data.datasets.columns import Columns
    from frostline.data.requests import Request
    from frostline.run.ledger_only import require_weights

    require_weights(net, weights)
    columns = Columns(inputs or ())
    request = Request(
        paths=paths or (), typed=texts or (), columns=columns, tokens=tokens, new_tokens=new_tokens
    )
    source = context.get_parameter_source("thresh")
    least = None if source and source.name == "DEFAULT" else thresh
    predict(
        net, request, weights, names=names, thresh=least, save=save, device=device, fast=fast
    ).show(as_json)


@app.command()
def explain(
    net: Net,
    data: Data = None,
    valid: Valid = None,
    task: TaskOption = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    freeze: FreezeOption = None,
    frozen_precision: FrozenPrecisionOption = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Show what each layer will do, why, and at what cost."""
    from frostline.cli.planning import explain

    config = replace(
        _config(net, data, valid, task, inputs, target, settings),
        freeze=selectors(freeze),
        frozen_precision=frozen_precision and frozen_precision.value,
    )
    explain(config).show(as_json)


@app.command()
def check(
    net: Net,
    data: Data = None,
    valid: Valid = None,
    task: TaskOption = None,
    inputs: InputColumns = None,
    target: TargetColumn = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Check these too.")] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Read a network and its data, and report every problem."""
    from frostline.cli.planning import check

    config = _config(net, data, valid, task, inputs, target, settings)
    check(replace(config, weights=weights)).show(as_json)


@app.command()
def diff(
    a: Annotated[
        Path,
        typer.Argument(
            metavar="A", help="Weights, a checkpoint, an adapter, a run, hf:NAME or timm:NAME."
        ),
    ],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same, later.")],
    net: Annotated[
        Path | None, typer.Option("--net", metavar="NET", help="The .cfg, for .weights files.")
    ] = None,
    frozen: Annotated[
        list[str] | None,
        typer.Option(metavar="SEL", help="Exit with 1 if any of these changed. May be repeated."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what changed between two files of weights."""
    from frostline.cli.diff import diff
    from frostline.run.ledger_only import require_weights

    require_weights(a, b)
    diff(a, b, net, selectors(frozen)).show(as_json)


@app.command()
def verify(
    folder: Run,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Also compare with hf:NAME, timm:NAME or a file."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a run against its plan and ledger; exit 1 on a breach."""
    from frostline.cli.verify import verify

    verify(folder, base).show(as_json)


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs' folders.")],
    as_json: Json = False,
) -> None:
    """Set runs side by side: what differed, scores, time."""
    from frostline.cli.compare import compare

    compare(folders).show(as_json)


@app.command()
def report(
    folder: Run,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page; by default DIR/report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a run: proof, curves, what moved."""
    from frostline.cli.report import report

    report(folder, out).show(as_json)


@app.command()
def export(
    net: Annotated[Path, typer.Argument(metavar="NET", help="A network, or a run's folder.")],
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, a run's final weights.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its ending chooses the format.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option("--format", metavar="KIND", help="onnx, safetensors, native or adapter."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, safetensors, native or an adapter."""
    from frostline.cli.export import export
    from frostline.run.ledger_only import require_weights

    require_weights(net, weights)
    export(net, weights, out, kind).show(as_json)


def main(arguments: list[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    if is_launched():
        end_with_launcher()
    with reporting():
        if words and words[0] in ("detector", "classifier", "partial"):
            from frostline.cli import darknet

            darknet.main(words)
            sys.exit(0)
        app(words, prog_name="frostline", obj=words)
