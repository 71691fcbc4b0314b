"""Random freezes, thaws, phases, batches and steps, against plain PyTorch."""

import copy
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import frostline as fl
from tests.support import TwoHeads, batches, state

PARTS = ("trunk", "head1", "head2")
TRAINS = {None: PARTS, "one": ("trunk", "head1"), "two": ("trunk", "head2"), "top": ("head2",)}
BATCHES = batches(3)


class Oracle:
    """The rules, spelt out part by part. Phase "two" has an optimizer of its own."""

    def __init__(self, model):
        self.model, self.parts = model, dict(model.named_children())
        self.common = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
        self.own = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        self.manual, self.switch, self.phase, self.steps = {}, False, None, 0
        self.begin()

    def begin(self):
        self.model.zero_grad()
        self.batches, self.reached = 0, set()
        self.buffers = {n: [b.clone() for b in part.buffers()] for n, part in self.parts.items()}

    def trains(self, name):
        by_rule = {"trunk": self.switch, "head1": 2 <= self.steps < 4, "head2": False}[name]
        return not self.manual.get(name, by_rule or name not in TRAINS[self.phase])

    def take_back(self, name):
        self.parts[name].zero_grad()
        self.reached.discard(name)
        for buffer, old in zip(self.parts[name].buffers(), self.buffers[name], strict=True):
            buffer.copy_(old)

    def apply(self):
        for name, part in self.parts.items():
            part.requires_grad_(self.trains(name)).train(self.trains(name))
            if not self.trains(name):
                self.take_back(name)

    def step(self):
        self.apply()
        for name in set(PARTS) - self.reached:
            self.take_back(name)
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= self.batches
        (self.own if self.phase == "two" else self.common).step()
        self.steps += 1
        self.begin()


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.switch, self.inside = TwoHeads(), torch.tensor(False), ExitStack()
        self.oracle = Oracle(copy.deepcopy(self.model))
        rules = [
            fl.Optimize("*", fl.AdamW(lr=0.01, weight_decay=0.1, decay_on="*")),
            fl.Freeze("trunk", when=self.switch),
            fl.Freeze("head1", since=2, until=4),
            fl.Phase("one", TRAINS["one"]),
            fl.Phase("two", TRAINS["two"], [fl.Optimize("*", fl.SGD(lr=0.05, momentum=0.9))]),
            fl.Phase("top", TRAINS["top"]),
        ]
        self.engine = fl.Engine(self.model, rules, fast=False)

    @rule(name=st.sampled_from(PARTS), frozen=st.booleans())
    def by_hand(self, name, frozen):
        (self.engine.freeze if frozen else self.engine.unfreeze)(name)
        self.oracle.manual[name] = frozen
        self.oracle.apply()

    @precondition(lambda self: not self.oracle.batches)
    @rule(name=st.sampled_from(PARTS))
    def release(self, name):
        self.engine.release(name)
        self.oracle.manual.pop(name, None)

    @rule()
    def flip(self):
        self.switch.logical_not_()
        self.oracle.switch = not self.oracle.switch

    @precondition(lambda self: not self.oracle.batches)
    @rule(phase=st.sampled_from(list(TRAINS)))
    def enter(self, phase):
        self.inside.close()
        self.oracle.phase = phase
        if phase:
            self.inside.enter_context(self.engine.phase(phase))

    @rule(
        batch=st.sampled_from(range(3)),
        heads=st.sampled_from([[0], [1], [0, 1]]),
        end=st.booleans(),
    )
    def learn(self, batch, heads, end):
        (x, y), oracle = BATCHES[batch], self.oracle
        used = {"trunk", *(f"head{head + 1}" for head in heads)}
        if not any(map(oracle.trains, used)):
            return
        outputs = self.engine(x)
        self.engine.backward(sum(F.cross_entropy(outputs[head], y) for head in heads))
        oracle.apply()
        outputs = oracle.model(x)
        sum(F.cross_entropy(outputs[head], y) for head in heads).backward()
        oracle.batches += 1
        oracle.reached |= set(filter(oracle.trains, used))
        if end:
            self.step()

    @precondition(lambda self: self.oracle.batches)
    @rule()
    def step(self):
        self.engine.step()
        self.oracle.step()

    @rule()
    def evaluate(self):
        self.engine.eval()(BATCHES[0][0])
        self.model.train()
        self.oracle.apply()

    @invariant()
    def has_the_oracles_bytes(self):
        assert state(self.model) == state(self.oracle.model)
        assert self.engine.steps == self.oracle.steps

    def teardown(self):
        self.inside.close()
        self.engine.check()


TestAnyOrder = Machine.TestCase
TestAnyOrder.settings = settings(settings.get_profile("quick"), stateful_step_count=40)
