"""`caffe train` as a Job."""

from functools import partial

from frostline.codecs.files import require_file
from frostline.codecs.problems import Problems
from frostline.errors import FormatError
from frostline.formats.caffe.feeding import Feed
from frostline.formats.caffe.network import Net, weighted_total
from frostline.formats.caffe.opening import lay_out, stated
from frostline.formats.caffe.passes import passes
from frostline.formats.caffe.record import net_text, probe
from frostline.formats.caffe.rules import require_trainable, review, rules
from frostline.formats.caffe.samples import samples
from frostline.formats.caffe.snapshots import write_if_due
from frostline.formats.caffe.testing import Tests
from frostline.formats.caffe.weights import load_weights
from frostline.formats.request import Request
from frostline.plan.seeding import seeded
from frostline.run.job import Job

NET = "net.prototxt"


def job(request: Request) -> Job:
    """A .caffemodel has no count of iterations, so a run starts at 0."""
    train, solver = stated(request.net, "TRAIN")
    if solver is None:
        raise FormatError(
            f"{request.net}: this is a net, which does not say how to train. Give a solver, with "
            f'at least net: "{request.net.name}", base_lr, lr_policy and max_iter.'
        )
    settings, problems = solver.settings, Problems()
    planned, iter_size = solver.extent()
    last, seed = (
        min(planned, request.steps or planned),
        request.seed + max(0, settings["random_seed"]),
    )
    files = [require_file(request.weights, "weights file")] if request.weights else solver.weights()
    layout = lay_out(train, request.data)
    with seeded(seed):
        net = Net(layout)
        loaded = load_weights(net, files)
        plan = rules(net, settings, request.freeze)
        is_resumed = request.first_step is not None
        require_trainable(net, review(net, plan, settings), set(() if is_resumed else loaded.new))
        tests = Tests(solver, net, files, seed, problems)
    with problems.noting():
        feed = Feed(layout, (seed, 0), request.data, problems)
        feed.survey(problems, last * iter_size)
    tests.survey(problems, last)
    problems.require_none()
    if request.views:
        feed.fix_views(request.views)
    return Job(
        model=net,
        rules=plan,
        feed=passes(layout, feed, iter_size, request.workers),
        loss=lambda values, _: weighted_total(layout.loss_weights, values),
        final_name="final.caffemodel",
        write_final=lambda path, _: net.save(path),
        probe=probe(layout),
        last_step=last,
        planned_step=planned,
        validate=tests.run if tests.nets else None,
        validate_every=settings["test_interval"] or None,
        after_update=partial(write_if_due, settings, net),
        samples=partial(samples, net, feed, tests),
        network=(NET, net_text(layout, tests.nets[0][0].layout if tests.nets else None).encode()),
        notes=loaded.lines() if files and not is_resumed else (),
        may_change=("mean_file", "source", "root_folder"),
        sources=request.sources() | {k: ", ".join(v) for k, v in loaded._asdict().items() if files},
    )
