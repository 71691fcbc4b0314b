"""The commands and their options. Each imports its work only when run, so --help is quick."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from frostline import __version__
from frostline.cli.families import command, needs_recipe, trained
from frostline.cli.options import (
    Data,
    Device,
    Fast,
    FreezeOption,
    Json,
    Net,
    Seed,
    Settings,
    Start,
    Trained,
    Weights,
)
from frostline.cli.output import reporting
from frostline.cli.processes import end_with_launcher, is_launched, launch

app = typer.Typer(
    help="Fine-tune networks so that frozen means frozen, and prove it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"frostline {__version__}")
        raise typer.Exit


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
    weights: Start = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recipe.")] = Path("recipe.toml"),
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Write a commented recipe for a model and its data."""
    from frostline.cli import recipes

    given = recipes.changes(settings or [], data=data, weights=weights)
    recipes.init(model, out, given).show(as_json)


@app.command()
def train(
    context: typer.Context,
    net: Net,
    data: Data = None,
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
    compile: Annotated[
        bool, typer.Option("--compile", help="Put what trains through torch.compile.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write TensorBoard's events into DIR.")
    ] = False,
    seed: Seed = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Train a network, with a ledger of what is frozen."""
    if processes > 1 and not is_launched():
        launch(processes, context.obj, device)

    from frostline.cli.training import selectors, train
    from frostline.formats.request import Request

    request = Request(net=net, freeze=selectors(freeze or []), steps=steps)
    of_input: dict[str, Any] = {"data": data, "weights": weights, "views": views, "seed": seed}
    flags: dict[str, Any] = {"cache": cache, "cache_gb": cache_gb, "fast": None if fast else False}
    flags |= {"checkpoint_every": checkpoint_every, "validate_every": validate_every}
    switches = {"cache_half": cache_half, "compile": compile, "tensorboard": tensorboard}
    flags = {key: value for key, value in flags.items() if value is not None}
    flags |= {key: True for key, is_on in switches.items() if is_on}
    if needs_recipe(net, data, settings):
        from frostline.cli import recipes

        given = recipes.changes(settings or [], **of_input, **flags)
        recipes.train(request, out, given, device, resume).show(as_json)
    else:
        of_input["seed"] = seed or 0
        request = replace(request, clear=clear, **of_input)
        train(request, out, device=device, resume=resume, **flags).show(as_json)


@app.command("eval")
def evaluate(
    net: Trained,
    weights: Weights = None,
    data: Data = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Score a network on its validation images."""
    net, weights = trained(net, weights)
    command("evaluate", net)(net, weights, data, device, fast).show(as_json)


@app.command()
def predict(
    net: Trained,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Pictures to look at.")],
    weights: Weights = None,
    names: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Class names, one a line.")
    ] = None,
    thresh: Annotated[
        float, typer.Option(min=0, max=1, metavar="T", help="Report scores above this.")
    ] = 0.25,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the pictures with their boxes here.")
    ] = None,
    device: Device = "auto",
    fast: Fast = True,
    as_json: Json = False,
) -> None:
    """Find objects in pictures, or classify them."""
    net, weights = trained(net, weights)
    command("predict", net)(
        net, images, weights, names=names, thresh=thresh, save=save, device=device, fast=fast
    ).show(as_json)


@app.command()
def explain(
    net: Net,
    data: Data = None,
    freeze: FreezeOption = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Show what each layer will do, why, and at what cost."""
    if needs_recipe(net, data, settings):
        from frostline.cli import recipes

        recipes.explain(net, freeze or [], recipes.changes(settings or [], data=data)).show(as_json)
    else:
        command("explain", net)(net, freeze or []).show(as_json)


@app.command()
def check(
    net: Net,
    data: Data = None,
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="Check these too.")] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Read a network and its data as training would, and report every problem."""
    if needs_recipe(net, data, settings):
        import_module("frostline.cli.recipes").check(net, data, weights, settings or []).show(
            as_json
        )
    else:
        command("check", net)(net, data, weights).show(as_json)


@app.command()
def diff(
    a: Annotated[
        Path,
        typer.Argument(
            metavar="A", help="A file of weights, a checkpoint, a folder of shards, or a run."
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

    diff(a, b, net, frozen or []).show(as_json)


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    as_json: Json = False,
) -> None:
    """Check a run against its plan and ledger; exit 1 on a breach."""
    from frostline.cli.verify import verify

    verify(folder).show(as_json)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page; by default DIR/report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page about a run: its proof, its curves, what moved."""
    import_module("frostline.cli.report").report(folder, out).show(as_json)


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
        str | None, typer.Option("--format", metavar="KIND", help="onnx, safetensors or native.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a trained network as ONNX, as safetensors, or in its own format."""
    import_module("frostline.cli.export").export(net, weights, out, kind).show(as_json)


def main(arguments: list[str] | None = None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    if is_launched():
        end_with_launcher()
    with reporting():
        if words and words[0] in ("detector", "classifier", "partial"):
            import_module("frostline.cli.darknet").main(words)
            sys.exit(0)
        app(words, prog_name="frostline", obj=words)
