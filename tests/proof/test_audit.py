import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

import frostline as fl
from tests.support import SGD_ARGUMENTS, TRAIN_ALL, TwoHeads, batches, changed, net, state, train

STATISTICS = {f"stem.1.{key}" for key in ("running_mean", "running_var", "num_batches_tracked")}
PARAMETERS = {"stem.0.weight", "stem.0.bias", "stem.1.weight", "stem.1.bias"}


def sgd(parameters, **more):
    return torch.optim.SGD(parameters, **SGD_ARGUMENTS | more)


def loop(model, optimizer, steps=4, before=None, between=None, set_to_none=True):
    for step, (x, y) in enumerate(batches(steps)):
        if before:
            before(step)
        optimizer.zero_grad(set_to_none=set_to_none)
        F.cross_entropy(model(x), y).backward()
        if between:
            between(step)
        optimizer.step()


def causes(found):
    return {name: leak.cause for name, leak in found.leaks.items()}


def warned(found):
    return {(warning.name, warning.cause) for warning in found.warnings}


def assert_clean(found):
    assert not found.leaks and not found.warnings, found


def frozen_net():
    model = net()
    model.stem.requires_grad_(False).eval()
    return model


def all_but_stem(model):
    return list(model[1:].parameters())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 6, bias=False)

    def forward(self, x):
        return self.head(self.trunk((x[:, 0, 0, 0] > 0).long()))


def test_statistics_in_training_mode():
    model = frozen_net().train()
    before = state(model)
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()))
    assert causes(found) == dict.fromkeys(STATISTICS, "statistics")
    assert set(found.leaks) == changed(model, before) & (STATISTICS | PARAMETERS)
    assert warned(found) == {("stem.1", "batch")}
    assert set(found.frozen) == STATISTICS | PARAMETERS
    assert ".eval()" in str(found.leaks["stem.1.running_mean"])
    assert max(map(len, str(found).splitlines())) <= 80


@pytest.mark.parametrize("setting", [{"momentum": 0.0}, {"track_running_stats": False}])
def test_normalising_by_the_batch_with_fixed_statistics(setting):
    model = frozen_net().train()
    vars(model.stem[1]).update(setting)
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()))
    assert set(found.leaks) <= {"stem.1.num_batches_tracked"}
    assert warned(found) == {("stem.1", "batch")}


def test_modules_without_parameters_are_frozen_with_the_part_around_them():
    def part():
        return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, affine=False), nn.Dropout())

    model = nn.Sequential(part().requires_grad_(False), part(), nn.Dropout(), net())
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()))
    assert set(found.leaks) == {name.replace("stem", "0") for name in STATISTICS}
    assert warned(found) == {("0.1", "batch"), ("0.2", "dropout")}


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("way", ["flag", "zero_", "assign", "hook", "detach"])
def test_decay_or_momentum_on_a_zero_gradient(way, options):
    model = net()
    model.stem.eval()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    loop(model, optimizer, 2)
    optimizer.zero_grad(set_to_none=False)
    if way == "flag":
        model.stem.requires_grad_(False)
    if way == "detach":
        model.stem.register_forward_hook(lambda module, args, output: output.detach())
    for parameter in model.stem.parameters() if way == "hook" else ():
        parameter.register_hook(torch.zeros_like)

    def zero(step):
        for parameter in model.stem.parameters():
            if way == "zero_":
                parameter.grad.data.zero_()
            if way == "assign":
                parameter.grad = torch.zeros_like(parameter)

    with fl.audit(model) as found:
        loop(model, optimizer, 1, between=zero, set_to_none=False)
    assert causes(found) == dict.fromkeys(PARAMETERS, "decay")
    assert not found.warnings


def test_gradients_set_by_hand():
    model = nn.Linear(2, 2)
    with fl.audit(model) as found:
        model.weight.grad, model.bias.grad = torch.zeros(2, 2), torch.ones(2)
        sgd(model.parameters()).step()
    assert causes(found) == {"weight": "decay"}


def test_a_stale_gradient():
    model = net()
    optimizer = sgd(model.parameters())
    with fl.audit(model) as found:
        F.cross_entropy(model(batches(1)[0][0]), torch.zeros(4).long()).backward()
        model.head.requires_grad_(False)
        optimizer.step()
    assert causes(found) == {"head.weight": "stale_gradient", "head.bias": "stale_gradient"}


@pytest.mark.parametrize(("decay", "want"), [(0.1, {"head.weight": "decay"}), (0, {})])
def test_masked_rows(decay, want):
    model = net()
    model.head.weight.register_hook(lambda gradient: gradient * torch.tensor([[0], [1], [1]]))
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters(), weight_decay=decay))
    assert causes(found) == want


@pytest.mark.parametrize("way", ["rate", "own optimizer", "no_grad", "grad=None", "left out"])
@pytest.mark.parametrize("steps", [1, 3])
def test_statistics_of_a_part_that_needs_a_gradient_and_does_not_train(way, steps):
    model = net()
    groups = [{"params": all_but_stem(model)}]
    if way in ("rate", "no_grad", "grad=None"):
        groups.append({"params": model.stem.parameters(), "lr": 0 if way == "rate" else 0.1})
    if way == "no_grad":
        model.stem.forward = torch.no_grad()(model.stem.forward)
    own = sgd(model.stem.parameters(), lr=0) if way == "own optimizer" else None
    between = {"own optimizer": lambda _: own.step(), "grad=None": lambda _: model.stem.zero_grad()}
    with fl.audit(model) as found:
        loop(model, sgd(groups), steps, between=between.get(way))
    assert causes(found) == dict.fromkeys(STATISTICS, "statistics")
    unheld = {name for name, cause in warned(found) if cause == "no_optimizer"}
    assert unheld == (PARAMETERS if way == "left out" else set())


@pytest.mark.parametrize("rests", [True, False])
@pytest.mark.parametrize("by", ["flag", "rate"])
@pytest.mark.parametrize("span", [range(3), range(2, 4), range(3, 6)])
def test_only_what_happens_while_frozen_counts(span, by, rests):
    model = net()
    optimizer = sgd([{"params": model.stem.parameters()}, {"params": all_but_stem(model)}])

    def before(step):
        model.stem.train(not rests or step not in span)
        if by == "flag":
            model.stem.requires_grad_(step not in span)
        else:
            optimizer.param_groups[0]["lr"] = 0.0 if step in span else 0.05

    with fl.audit(model) as found:
        loop(model, optimizer, 6, before)
    assert set(found.leaks) == (set() if rests else STATISTICS)
    assert warned(found) == (set() if rests else {("stem.1", "batch")})


@pytest.mark.parametrize("joins", [None, 2, 4])
def test_a_thawed_tensor_that_no_optimizer_holds(joins):
    model = frozen_net()
    optimizer = sgd(all_but_stem(model))

    def before(step):
        if step == 2:
            model.stem.requires_grad_(True).train()
        if step == joins:
            optimizer.add_param_group({"params": model.stem.parameters()})

    with fl.audit(model) as found:
        loop(model, optimizer, 6, before)
    assert not found.leaks
    assert warned(found) == (set() if joins == 2 else {(n, "no_optimizer") for n in PARAMETERS})


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_an_optimizer_that_is_out_of_use_does_not_hold_a_thawed_tensor(earlier_steps):
    model = net()
    earlier = sgd(model.parameters())
    with fl.audit(model) as found:
        loop(model, earlier, earlier_steps)
        model.stem.eval()
        loop(model, sgd(all_but_stem(model)), before=lambda n: model.stem.requires_grad_(n > 1))
    assert warned(found) == {(name, "no_optimizer") for name in PARAMETERS}


@pytest.mark.parametrize("flagged", [True, False])
def test_a_teacher_that_follows_its_student(flagged):
    model = nn.ModuleDict({"student": net(), "teacher": net().eval().requires_grad_(not flagged)})

    def average(step):
        model.teacher.head.bias.data.lerp_(model.student.head.bias.data, 0.1)

    with fl.audit(model) as found:
        loop(model.student, sgd(model.student.parameters()), before=average)
    assert causes(found) == {"teacher.head.bias": "write"}


def test_named_by_the_user():
    model = net()
    with fl.audit(model, frozen=["stem", fl.select("head") & fl.role("bias")]) as found:
        loop(model, sgd(model.parameters()))
    want = dict.fromkeys({*PARAMETERS, "head.bias"}, "trains")
    assert causes(found) == want | dict.fromkeys(STATISTICS, "statistics")
    for wrong, words in [("stme", "Nearest names: stem"), (model.stem, "Expected a name")]:
        with pytest.raises(fl.FrostlineError, match=words), fl.audit(model, frozen=wrong):
            pytest.fail("the block ran")


@pytest.mark.parametrize("way", ["named", "memory", "thawed again"])
def test_a_tied_tensor(way):
    model = Tied()
    table = model.trunk[0].weight
    model.head.weight = nn.Parameter(table.data) if way == "memory" else table
    model.trunk.requires_grad_(False)
    model.head.requires_grad_(True)
    with fl.audit(model, frozen="trunk" if way == "named" else ()) as found:
        loop(model, sgd(model.parameters()))
    findings = [*found.leaks.values(), *found.warnings]
    assert [(finding.name, finding.cause) for finding in findings] == [("trunk.0.weight", "tied")]
    assert "head.weight" in str(findings[0])
    assert bool(found.leaks) == (way != "thawed again")


@pytest.mark.parametrize("way", ["tracked", "data", "replaced", "undone by the end", "then cast"])
def test_a_direct_write(way):
    model = frozen_net()
    layer, old = model.stem[0], model.stem[0].bias.clone()

    def write(step):
        if step == 1 and way == "replaced":
            layer.bias = nn.Parameter(old + 1, requires_grad=False)
        elif step == 1:
            (layer.bias.data if way in ("data", "then cast") else layer.bias).add_(1)
        if step == 3 and way == "undone by the end":
            layer.bias.copy_(old)

    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()), before=write)
        if way == "then cast":
            model.double()
    assert causes(found) == {"stem.0.bias": "write"}


def test_modules_that_write_to_themselves():
    model = Tied()
    model.trunk[0].max_norm = 0.1
    nn.utils.parametrizations.spectral_norm(model.trunk[1])
    model.trunk.requires_grad_(False)
    before = state(model.trunk)
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()))
    assert len(moved := changed(model.trunk, before)) == 3
    assert causes(found) == {f"trunk.{name}": "self_write" for name in moved}


CLEAN = {}


def clean(function):
    CLEAN[function.__name__] = function


@clean
def warm_up_from_zero_and_decay_to_zero(model):
    optimizers = (
        sgd(model.body.parameters()),
        sgd([*model.stem.parameters(), *model[2:].parameters()]),
    )
    rates = [0, 0, 0, 1, 1, 0, 0, 0, 0]
    schedules = [torch.optim.lr_scheduler.LambdaLR(o, rates.__getitem__) for o in optimizers]
    for x, y in batches(8):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for part in (*optimizers, *schedules):
            part.step()


@clean
def one_step_of_a_warm_up(model):
    optimizer = sgd(model.parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, float)
    loop(model, optimizer, 1)


@clean
def a_dead_layer_with_clipping(model):
    model.neck[1].bias.data.fill_(-100)
    parameters = list(model.parameters())
    loop(model, sgd(parameters), between=lambda _: nn.utils.clip_grad_norm_(parameters, 1e-3))
    assert not model.neck[0].weight.grad.any()


@clean
def accumulation_with_a_scaler_that_overflows(model):
    optimizer, scaler = sgd(model.parameters()), torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches(8)):
        scaler.scale(F.cross_entropy(model(x), y) * (torch.inf if step == 2 else 1)).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)


@clean
def evaluation_only(model):
    with torch.inference_mode():
        model(batches(1)[0][0])
        model.eval()(batches(1)[0][0])


@clean
def optimizers_that_take_turns(model):
    often, seldom = sgd(model[2:].parameters()), sgd(model[:2].parameters())
    for step, (x, y) in enumerate(batches(9)):
        model.zero_grad()
        with torch.set_grad_enabled(step % 4 == 3):
            features = model[:2](x)
        F.cross_entropy(model[2:](features), y).backward()
        (seldom if step % 4 == 3 else often).step()


@clean
def optimizers_that_freeze_each_others_part(model):
    turns = [(part, sgd(part.parameters())) for part in (model[:2], model[2:])]
    for part, optimizer in turns * 3:
        model.requires_grad_(False).eval()
        part.requires_grad_(True).train()
        loop(model, optimizer, 1, between=lambda _: model.requires_grad_(True))


@clean
def lbfgs(model):
    optimizer, (x, y) = torch.optim.LBFGS(model.parameters(), max_iter=3), batches(1)[0]

    def closure():
        optimizer.zero_grad(set_to_none=False)
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    optimizer.step(closure)
    optimizer.step(closure=closure)


@clean
def updates_by_hand(model):
    def descend(step):
        for parameter in model.body.parameters():
            parameter.data.sub_(parameter.grad + 0.01)

    loop(model, sgd([*model.stem.parameters(), *model[2:].parameters()]), between=descend)


@clean
def casts_and_a_new_head(model):
    loop(model, sgd(model.parameters()), 1)
    model.double()(batches(1)[0][0].double())
    model.float().to(memory_format=torch.channels_last).head = nn.LazyLinear(5)
    loop(model, sgd(model.parameters()), 2)
    model.bfloat16()


@clean
def functional_calls(model):
    others = {name: tensor + 1 for name, tensor in model.named_parameters()}
    torch.func.functional_call(model, others, batches(1)[0][0])
    loop(model, sgd(model.parameters()), 1)


@clean
def an_engine(model):
    rules = [
        fl.Freeze("body", since=1, until=3, stats="batch"),
        fl.Freeze("head.weight", rows=[0]),
        TRAIN_ALL,
        fl.Optimize("neck", fl.AdamW(lr=0.01)),
    ]
    train(fl.Engine(model, rules), batches(5))


@pytest.mark.parametrize("make", [net, frozen_net])
@pytest.mark.parametrize("name", CLEAN)
def test_a_clean_loop_reports_nothing(name, make):
    model = make()
    with fl.audit(model) as found:
        CLEAN[name](model)
    assert_clean(found)


def test_an_optimizer_that_has_not_had_its_turn():
    model = net()
    later = sgd(model.stem.parameters())
    with fl.audit(model) as found:
        loop(model, sgd(all_but_stem(model)))
    assert_clean(found)
    assert not later.state


def test_an_engine_with_phases_and_an_unused_head():
    model = TwoHeads()
    phases = fl.Phase("one", train=["trunk", "head1"]), fl.Phase("two", train=["head2"])
    engine = fl.Engine(model, [TRAIN_ALL, *phases])
    with fl.audit(model) as found:
        for x, y in batches(3):
            engine.backward(F.cross_entropy(engine(x)[0], y))
            engine.step()
        for x, y in batches(3):
            for head, phase in enumerate(["one", "two"]):
                with engine.phase(phase):
                    engine.backward(F.cross_entropy(engine(x)[head], y))
            engine.step()
    assert_clean(found)


def test_a_compiled_model():
    model = frozen_net().train()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with fl.audit(model) as found, fl.audit(compiled) as wrapped:
        loop(compiled, sgd(model.parameters()), 2)
    assert causes(found) == dict.fromkeys(STATISTICS, "statistics")
    assert warned(found) == {("stem.1", "batch")}
    assert set(wrapped.leaks) == {f"_orig_mod.{name}" for name in STATISTICS}


@pytest.mark.parametrize("rests", [True, False])
def test_a_thaw_where_no_forward_pass_is_seen(rests):
    """As in compiled code."""
    model = net()

    def before(step):
        model.stem.requires_grad_(step > 2).train(step > 2 or not rests)

    def unseen(x):
        for module in model.modules():
            x = x if isinstance(module, nn.Sequential) else module.forward(x)
        return x

    before(0)
    with fl.audit(model) as found:
        loop(unseen, sgd(model.parameters()), 5, before)
    assert causes(found) == ({} if rests else dict.fromkeys(STATISTICS, "statistics"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
def test_a_scripted_model():
    model = torch.jit.script(frozen_net().train())
    with fl.audit(model) as found:
        loop(model, sgd(model.parameters()), 1)
    assert causes(found) == dict.fromkeys(STATISTICS, "statistics")


def test_it_changes_nothing():
    def run(audited):
        torch.manual_seed(0)
        attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        model = nn.Sequential(nn.Flatten(1, 2), attention, nn.Unflatten(1, (3, 8)), frozen_net())
        with fl.audit(model) if audited else warnings.catch_warnings():
            loop(model, torch.optim.AdamW(model.parameters()))
            with torch.no_grad():
                output = model.eval()(batches(1)[0][0])
            torch.save(model, io.BytesIO())
            twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
            assert b"frostline" not in pickle.dumps(model)
        return [state(m) for m in (model, *twins)], output.tolist(), torch.get_rng_state().tolist()

    assert run(True) == run(False)


def test_nothing_is_left_after_an_exception():
    model, filters = frozen_net().train(), list(warnings.filters)
    model.head.register_forward_hook(
        lambda *_: 1 / (2 - model.stem[1].num_batches_tracked.item()) and None
    )
    with pytest.raises(ZeroDivisionError), fl.audit(model) as found:
        loop(model, sgd(model.parameters()))
    assert set(found.leaks) == STATISTICS
    assert not module_hooks._has_any_global_hook() and not _global_optimizer_pre_hooks
    assert all(parameter._backward_hooks is None for parameter in model.parameters())
    assert warnings.filters == filters


def test_the_assertion():
    model = frozen_net()
    with fl.assert_frozen(model):
        loop(model, sgd(model.parameters()))
    message = r"(?s)7 tensors that looked frozen, 3 changed.*stem.1.running_mean.*Remedy"
    with pytest.raises(AssertionError, match=message), fl.assert_frozen(model):
        loop(model.train(), sgd(model.parameters()))
    with fl.assert_frozen(model, allow=["statistics", "batch"]):
        loop(model, sgd(model.parameters()))
    with pytest.raises(AssertionError, match="Nothing looked frozen"), fl.assert_frozen(net()):
        pass
    with pytest.raises(fl.FrostlineError, match="no cause"), fl.assert_frozen(model, allow="stats"):
        pass
