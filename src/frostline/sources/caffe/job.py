"""Make the `Job` that does what `caffe train` does."""

from contextlib import suppress
from functools import partial

from frostline.codecs.error_list import ErrorList
from frostline.codecs.files import require_file
from frostline.engine.managed import ManagedEngine
from frostline.errors import FormatError, FrostlineError
from frostline.plan.rng import seeded
from frostline.run.config import TrainConfig
from frostline.run.evaluation import report_samples
from frostline.run.job import Job
from frostline.run.samples import Sample, as_picture, spread
from frostline.sources.caffe.batches import training_batches
from frostline.sources.caffe.data_layers import DataLayers
from frostline.sources.caffe.files import RUN_NET
from frostline.sources.caffe.layout import Layout
from frostline.sources.caffe.network import Net
from frostline.sources.caffe.opening import lay_out, read_net
from frostline.sources.caffe.python_layers import PythonLayers
from frostline.sources.caffe.record import probe, run_files
from frostline.sources.caffe.rules import require_trainable, review, rules
from frostline.sources.caffe.snapshots import write_if_due
from frostline.sources.caffe.task import CaffeTask
from frostline.sources.caffe.test_nets import TestNets
from frostline.sources.caffe.weights import load_weights


def job(config: TrainConfig, python_layers: PythonLayers | None = None) -> Job:
    """A .caffemodel has no count of iterations, so a run starts at 0."""
    train, solver = read_net(config.net, "TRAIN", python_layers)
    if solver is None:
        raise FormatError(
            f"{config.net}: this is a net, which does not say how to train. Give a solver, with "
            f'at least net: "{config.net.name}", base_lr, lr_policy and max_iter.'
        )
    settings, errors = solver.settings, ErrorList()
    planned, iter_size = solver.extent()
    last = min(planned, config.steps or planned)
    seed = (config.seed or 0) + max(0, settings["random_seed"])
    files = [require_file(config.weights, "weights file")] if config.weights else solver.weights()
    layout = lay_out(train, config.data)
    with seeded(seed):
        net = Net(layout)
        loaded = load_weights(net, files)
        all_rules = rules(net, settings, config.freeze)
        is_resumed = config.first_step is not None
        require_trainable(
            net, review(net, all_rules, settings), set(() if is_resumed else loaded.new)
        )
        tests = TestNets(solver, net, files, seed, errors)
    with errors.catching():
        data = DataLayers(layout, (seed, 0), config.data, errors)
        data.check(errors, last * iter_size)
    tests.check(errors, last)
    errors.require_none()
    if config.views:
        data.fix_views(config.views)
    test: Layout | None = tests.nets[0][0].layout if tests.nets else None
    with suppress(FrostlineError):  # The run does not need a net that it never tests.
        test = test or lay_out(solver.stated("TEST"))
    kept = run_files(net, test, bool(tests.nets), config.out)
    return Job(
        model=net,
        rules=all_rules,
        batches=training_batches(layout, data, iter_size, config.workers),
        loss=CaffeTask(layout).loss,
        final_name="final.caffemodel",
        write_final=lambda path, _: net.save(path),
        probe=probe(layout),
        last_step=last,
        planned_step=planned,
        validate=tests.run if tests.nets else None,
        losses=tests.losses,
        validate_every=settings["test_interval"] or None,
        after_update=partial(write_if_due, settings, net),
        samples=partial(_samples, net, data, tests),
        network=(RUN_NET, kept.pop(RUN_NET)),
        files=kept,
        notes=loaded.lines() if files and not is_resumed else (),
        may_change=("mean_file", "source", "root_folder"),
        sources=config.input_files()
        | {k: ", ".join(v) for k, v in loaded._asdict().items() if files},
    )


def _samples(net: Net, data: DataLayers, tests: TestNets, engine: ManagedEngine) -> list[Sample]:
    """Return samples from the first batch of the first test net, which the last validation has
    brought up to date, or else of the training net. Only an image classifier has any."""
    net, data, _ = tests.nets[0] if tests.nets else (net, data, 0)
    if not (task := CaffeTask(net.layout)).image_classes:
        return []
    batch, phase = task.batches(data, range(1))[0](), "test" if tests.nets else "training"
    images = batch.inputs.args[0].flip(1)  # They are in BGR.
    shown = {n: (as_picture(images[n]), f"{phase} sample {n + 1}") for n in spread(len(images))}
    return report_samples(task, batch, shown, engine, net if tests.nets else None)
