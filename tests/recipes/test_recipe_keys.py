"""What a recipe may say, and what a slip in one is told."""

import re
import tomllib
from pathlib import Path

import pytest
import tomlkit
import torch
from hypothesis import given
from hypothesis import strategies as st

import frostline as fl
from frostline import schedules
from frostline.codecs import toml
from frostline.plan import descriptions, selector_syntax
from frostline.plan.optimizers import Optimizer
from frostline.plan.rules import Rule, flatten, is_active
from frostline.recipes.job import job
from frostline.recipes.lengths import RunLength
from frostline.recipes.recipe import open_recipe
from frostline.recipes.rules import KINDS, OPTIMIZERS, RuleReader
from frostline.recipes.sections import SECTIONS
from frostline.run.config import TrainConfig
from frostline.sources.user_code import keywords_of
from tests.recipes.support import RECIPE, add, refused, trained

ROOT = Path(__file__).parents[2]
AWKWARD = '''\
a = """
[not.a.table]
x = 1""" # b = 2
"q.r" . s = [
  1, # [
  { t = "]", u = [2,
    3] },
]
[[list]]
v = 1
[[list]]
[list.inner]
w = 'it"s'
'''


def rules_of(text):
    Path("rules.toml").write_text(f'model = "m:f"\n{text}')
    return RuleReader(RunLength(total=200, epoch=25)).rules(
        open_recipe(Path("rules.toml")).document.top
    )


def test_each_key_is_found_at_its_line():
    lines = toml.parse(AWKWARD, Path("x")).lines
    wanted = {("a",): 1, ("q.r", "s"): 4, ("q.r", "s", 1, "t"): 6, ("q.r", "s", 1, "u", 1): 7}
    wanted |= {("list", 0, "v"): 10, ("list", 1): 11, ("list", 1, "inner", "w"): 13}
    assert {place: lines[place] for place in wanted} == wanted
    assert not {"x", "b", "not"} & {place[-1] for place in lines}


_KEYS = st.text("ab.\"'=[# ", min_size=1, max_size=3)
_VALUES = st.recursive(
    st.integers(0, 9) | st.text("x\n\"'[]{},#=\\", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=12,
)


@given(st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_every_place_of_any_document_has_a_line(data):
    def places(value, at):
        is_list = isinstance(value, list)
        inner = value.items() if isinstance(value, dict) else enumerate(value) if is_list else ()
        return {at}.union(*(places(item, (*at, key)) for key, item in inner))

    found = toml.parse(tomlkit.dumps(data), Path("x"))
    assert set(found.lines) == places(found.data, ()) - {()}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a", fl.select("a")),
        ("~a | b & role(bias)", ~fl.select("a") | fl.select("b") & fl.role("bias")),
        ("~(0..3|*.bn[12])", ~(fl.select("0..3") | "*.bn[12]")),
        ("upto( 'x (y)' ) & ~ role(\"weight\")", fl.upto("x (y)") & ~fl.role("weight")),
    ],
)
def test_selectors_bind_as_in_python(text, wanted):
    assert selector_syntax.parse(text) == wanted


@pytest.mark.parametrize("text", ["", "a |", "(a", "a)", "role()", "a ~ b", "(" * 5000 + "a"])
def test_what_is_no_selector_is_refused(text):
    with pytest.raises(fl.FrostlineError, match="is not a selector"):
        selector_syntax.parse(text)


SAME = {
    '[[freeze]]\nselect = ["a", 3]\nsince = "2 epochs"\nuntil = "50%"\nstats = "adapt"': fl.Freeze(
        "a", "3", since=50, until=100, stats="adapt"
    ),
    '[thaw_top_down]\nevery = "1 epoch"': fl.thaw_top_down(every=25),
    "[layerwise_decay]\nfactor = 0.5": fl.layerwise_decay(factor=0.5),
    '[thaw_top_down]\nselect = ["a", "b"]\nevery = "1 epoch"': fl.thaw_top_down("a", "b", every=25),
    '[freeze_bottom_up]\nselect = "a"\nevery = 3': fl.freeze_bottom_up("a", every=3),
    '[[freeze_settled]]\nsince = "25%"': fl.FreezeSettled(since=50),
    '[freeze_settled]\nselect = ["a", "b"]\nthreshold = 0.1': fl.FreezeSettled(
        "a", "b", threshold=0.1
    ),
    '[sample_blocks]\ncount = 2\nevery = "1 epoch"\ndrop_state = true': fl.SampleBlocks(
        2, 25, True
    ),
    "[only_norms]": fl.only_norms(),
    '[only_biases]\nselect = "fc"': fl.only_biases("fc"),
    '[layerwise_decay]\nselect = ["a", "b"]\nfactor = 0.5': fl.layerwise_decay(
        "a", "b", factor=0.5
    ),
    '[multiply]\nselect = ["a", "b"]\nlr = 2': fl.Multiply(fl.select("a") | "b", lr=2),
    '[on_thaw]\nreset = true\nwarmup_steps = "5%"': fl.OnThaw("*", reset=True, warmup_steps=10),
    "[clip]\nnorm = 1.5": fl.Clip(norm=1.5),
    '[ema]\ndecay = 0.9\nuntil = "100%"': fl.EMA(decay=0.9, until=200),
    "[loss_scale]\ninitial = 8": fl.LossScale(8),
    '[stop_gradient]\nselect = "a"': fl.StopGradient("a"),
    "[stochastic_depth]\nsurvival = 0.8": fl.StochasticDepth("*", 0.8),
    '[dropblock]\nselect = "a"\nblock_size = 3\nrate = 0.1\nramp_steps = "1 epoch"': (
        fl.AddDropBlock("a", 3, 0.1, 25)
    ),
    '[optimize]\noptimizer = "adamw"\nbetas = [0.8, 0.9]\ndecay_on = "~role(bias)"': fl.Optimize(
        "*", fl.AdamW(betas=(0.8, 0.9), decay_on=~fl.role("bias"))
    ),
    '[optimize]\noptimizer = "torch.optim:NAdam"\nlr = 0.1\nmomentum_decay = 0.2': fl.Optimize(
        "*", fl.Torch(torch.optim.NAdam, 0.1, momentum_decay=0.2)
    ),
    '[[phase]]\nname = "d"\ntrain = ["a"]\n[phase.clip]\nvalue = 1.0': fl.Phase(
        "d", ["a"], [fl.Clip(value=1.0)]
    ),
}


@pytest.mark.parametrize("text", SAME, ids=lambda text: text.split("]")[0].strip("["))
def test_a_table_is_its_python_rule(here, text):
    assert [*map(descriptions.describe_rule, rules_of(text))] == [
        *map(descriptions.describe_rule, flatten(SAME[text]))
    ]


def test_every_public_rule_and_optimizer_can_be_said():
    public = [kind for name in fl.__all__ if isinstance(kind := getattr(fl, name), type)]
    assert {k for k in public if issubclass(k, Rule)} - {*KINDS.values()} == {
        fl.Autocast,
        fl.FrozenPrecision,
    }
    assert {k for k in public if issubclass(k, Optimizer)} - {*OPTIMIZERS.values()} == {fl.Torch}


def test_rows_and_when(here):
    Path("mine.py").write_text("def odd(step):\n    return step % 2\n")
    (rule,) = rules_of('[freeze]\nselect = "a"\nrows = "2..4"\nwhen = "mine:odd"')
    assert rule.rows == slice(2, 5) and [is_active(rule, step) for step in (0, 1)] == [False, True]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ('"cosine"', schedules.cosine(0.1, 200)),
        ('{ kind = "poly", warm_up = "10%" }', schedules.warm_up(schedules.poly(0.1, 180), 20)),
        ('{ kind = "multistep", milestones = [5, "75%"] }', schedules.multistep(0.1, [5, 150])),
        (
            '[{ lr = 0.5 }, { kind = "cosine", at = "2 epochs" }]',
            schedules.join(0.5, schedules.cosine(0.1, 150), at=[50]),
        ),
    ],
)
def test_schedules(here, text, wanted):
    (rule,) = rules_of(f'[optimize]\noptimizer = "SGD"\nlr = 0.1\nschedule = {text}')
    assert [rule.optimizer.rate(step) for step in range(210)] == [*map(wanted, range(210))]


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("epochs = 4", "epoch = 4", 11, '[train] has no key "epoch". The nearest is "epochs"'),
        ("epochs = 4", "batch_size = 4", 11, 'The nearest is "batch"'),
        ("epochs = 4", "lr = 4", 11, "It belongs in [[optimize]]"),
        ("epochs = 4", 'epochs = "4"', 11, "should be a whole number"),
        ("epochs = 4", "epochs = 0", 11, "should be greater than or equal to 1"),
        ("epochs = 4", "epochs = 4\nsteps = 3", 12, "and not both"),
        ("epochs = 4", "epochs = 4\nepochs = 5", 12, "Give it only once"),
        ("epochs = 4", "fast = False", 11, "in lower case"),
        ("epochs = 4", 'best = "accuracy"', 11, "top1"),
        ("epochs = 4", 'loss = "hinge"', 11, "cross_entropy"),
        ("epochs = 4", 'validate_every = "2 days"', 11, "is not a length"),
        ("epochs = 4", 'loss = "mse"\nlabel_smoothing = 0.1', 12, "only for cross_entropy"),
        ("epochs = 4", "validate_every = 0", 11, "must be above 0"),
        ("epochs = 4", 'best = "top5"', 11, "one of top1, f1, loss"),
        ("[train]", "[trian]", 10, 'The nearest is "train"'),
        ("lr = 0.05", "lr = 0,05", 16, "decimal point"),
        ("lr = 0.05", "lr = nan", 16, "finite"),
        ("lr = 0.05", "momentum = 0.9", 16, '[[optimize]] has no key "momentum"'),
        ("lr = 0.05", 'schedule = "cosin"', 16, 'The nearest is "cosine"'),
        ("lr = 0.05", 'schedule = { kind = "step" }', 16, "needs the key every"),
        ("lr = 0.05", 'select = "heat"', 16, "Nearest names: head"),
        ("lr = 0.05", '[[freeze]]\nselect = "*"', None, "no parameter is left to train"),
        ('"adam"', "adam", 15, "Put text in quotes"),
        ('"adam"', '"adma"', 15, 'The nearest is "Adam"'),
        ('optimizer = "adam"', 'optimiser = "adam"', 15, 'The nearest is "optimizer"'),
        ('"photos"', '"fotos"', 1, '"fotos" does not exist'),
        ('"photos"', '"C:\\Users\\me"', 1, "backslash"),
        ('data = "photos"', 'data = "photos"\nformat = 2', 2, "Upgrade"),
        ('data = "photos"', 'data = "photos"\nmodel = "timm:x"', 2, "needs one model"),
        ("padding = 1", "pading = 1", 5, 'The nearest is "padding"'),
        ("padding = 1", "padding = 0", 6, "given [4, 6, 6], [4, 4, 4]"),
        ('"more"]', '"mor"]', 6, "Nearest: more"),
        ('"Mean"', '"Mena"', 7, 'The nearest is "Mean"'),
        ('"classes"', "5", None, "the data has 3 classes"),
        ('"classes"', "10_000_000_000_000", 8, "more than this machine's"),
        ("lr = 0.05", f"lr = {'[' * 2000}", 1, "nest more than 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_slip_is_named_with_its_line(here, cli, old, new, line, words):
    Path("recipe.toml").write_text(RECIPE.replace(old, new))
    said = refused(cli)
    assert f"recipe.toml:{line or ''}" in said and words in said


def test_all_wrong_keys_are_told_at_once_and_before_the_model_is_sought(here, cli):
    text = 'model = "absent:model"\n[train]\nepoch = 1\n[[freeze]]\nselct = "a"\n'
    Path("recipe.toml").write_text(text)
    said = refused(cli)
    assert "recipe.toml:3" in said and "recipe.toml:5" in said and "absent" not in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(here, cli, encoding):
    Path("recipe.toml").write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    assert cli("check", "recipe.toml", "--json").data["steps"] == 16


def test_overrides_reach_tables_lists_and_the_kept_recipe(here, cli):
    settings = "train.steps=3", "optimize.lr=.25", "freeze.0.select=conv", "augment.flip=true"
    trained(cli, *(f"--set={one}" for one in settings), "--seed", "7", "--freeze", "more")
    kept = tomllib.loads(Path("run/recipe.toml").read_text())
    assert (kept["train"]["steps"], kept["train"]["seed"], kept["optimize"][0]["lr"]) == (
        3,
        7,
        0.25,
    )
    assert kept["freeze"] == [{"select": "conv"}, {"select": ["more"]}]
    assert "epochs" not in kept["train"] and kept["augment"] == {"flip": True}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.epoch=3", '--set train.epoch: [train] has no key "epoch"'),
        ("epochs=3", "It belongs in [train]"),
        ("train.epochs", "write key=value"),
        ("train.epochs.x=1", "is a single value"),
        ("optimize.lr=1", "there are 2 of optimize"),
        ("train.epochs=many", '--set train.epochs: epochs = "many" should be a whole number'),
    ],
)
def test_a_wrong_override_is_named(here, cli, setting, words):
    add('[[optimize]]\nselect = "head"\noptimizer = "sgd"\n')
    assert words in refused(cli, "--set", setting)


def test_the_reference_has_every_key():
    page = (ROOT / "docs/reference/recipes.md").read_text()
    keys = [key for section in SECTIONS.values() for key in keywords_of(section)]
    assert [key for key in keys if f"`{key}`" not in page] == []
    assert [kind for kind in KINDS if f"[{kind}]" not in page] == []


def test_the_recipes_of_the_reference_are_whole(here):
    shown = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs/reference/recipes.md").read_text(), re.DOTALL
    )
    counts = []
    for text in shown:
        Path("recipe.toml").write_text(text)
        recipe = open_recipe(Path("recipe.toml"))
        counts.append(len(RuleReader(RunLength(1000, 100)).rules(recipe.document.top)))
        assert (
            recipe.model.source or job(recipe, TrainConfig(net=here)).model.head.out_features == 3
        )
    assert counts == [2, 0, 1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/recipes/*.toml")), ids=lambda p: p.stem)
def test_the_examples_have_only_known_keys(path):
    assert RuleReader(RunLength(1000, 100)).rules(open_recipe(path).document.top)
