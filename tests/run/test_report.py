"""The page, as an HTML parser sees it."""

import base64
import json
import re
import shutil
from collections import OrderedDict
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import cv2
import numpy as np
import pytest
from torch import nn
from torch.utils.data import DataLoader

import frostline as fl
from frostline.run.samples import Sample, encode
from frostline.tasks.base import Label
from tests.darknet.darknet_support import colour_set
from tests.run.test_resuming import contents, crash_at, fit, flip
from tests.support import FIXTURES, TRAIN_ALL, batches, net

STORED = FIXTURES / "formats"
NASTY = "</style></svg><script>alert(1)</script>\"'&amp; $\\frac{$ {{7*7}}"


class Page(HTMLParser):
    """Every tag must be closed, and none may run or fetch anything."""

    def __init__(self, path):
        super().__init__()
        self._tree, self._open = TreeBuilder(), []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self._open
        self.root = self._tree.close()
        self.text = words(self.root.find("body"))
        self.verdict = words(self.root.find("body")[0])

    def handle_starttag(self, tag, attrs):
        assert tag not in ("script", "link", "iframe", "object", "a")
        for key, value in attrs:
            assert not key.startswith("on")
            assert not key.endswith(("src", "href")) or value.startswith(("data:image/", "#"))
        self._tree.start(tag, dict(attrs))
        self._open.append(tag)
        if tag in ("meta", "img"):
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self._tree.end(tag)

    def handle_data(self, data):
        self._tree.data(data)

    def all(self, kind):
        return [e for e in self.root.iter() if kind in e.get("class", "").split()]

    @property
    def map(self):
        """For each row, what it shows for each update."""
        return {
            words(name): [i.get("class") for i in cells for _ in range(int(i.get("style")[5:]))]
            for name, cells, _ in self.all("row")
        }

    @property
    def states(self):
        rows = self.root.find(".//table[@id='layers']")[1:]
        return {words(row[0]): words(row[2]) for row in rows}


def words(element):
    return " ".join(" ".join(element.itertext()).split())


@pytest.fixture
def report(cli, tmp_path):
    def make(folder):
        result = cli("report", folder, "--out", tmp_path / "page.html", "--json")
        assert result.status == 0, result.err
        page = Page(tmp_path / "page.html")
        page.facts = result.data
        return page

    return make


def test_a_fit_shows_every_part(tmp_path, report):
    model, data, out = net(), batches(6), tmp_path / "run"
    model.neck.append(fl.DropBlock(2, 0.2, ramp_steps=4))
    rules = [TRAIN_ALL, fl.Freeze("stem"), fl.Freeze("body", until=2)]
    rules += [fl.Optimize("neck.0", fl.SGD(0.0)), fl.Optimize("head", fl.SGD(1e-6))]
    fit(out, 5, data, rules, model, validate=lambda _: {"top1": 0.625}, checkpoint_every=1)
    page = report(out)
    assert "Verified: every frozen tensor kept every bit" in page.verdict
    assert (page.facts["ok"], page.facts["missing"]) == (True, [])
    charts = {words(chart[0][0]): words(chart) for chart in page.all("chart")}
    assert list(charts) == ["Loss", "top1", "Learning rate", "DropBlock"]
    assert all("thaw" in text for text in charts.values())
    assert "After update 2, thaw body.0 … body.1" in page.text
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines()[:5])
    assert [line["dropblock"] for line in lines] == pytest.approx([0, 0.05, 0.1, 0.15, 0.2])
    assert page.map["stem.0"] == ["frozen"] * 5
    assert page.map["neck.0"] == ["unmoved"] * 5
    assert [kind == "frozen" for kind in page.map["body.0"]] == [True, True, False, False, False]
    assert int(page.map["head"][-1][1:]) < int(page.map["body.0"][-1][1:])
    states = [page.states[name] for name in ("stem.1", "body.1", "head", "pool")]
    assert states == ["frozen throughout", "frozen for a time", "never frozen", ""]
    for task in ("data", "forward", "backward", "update", "validation", "checkpoints", "set-up"):
        assert task in words(page.root.find(".//table[@id='time']"))
    chances = model.eval()(data[0][0]).softmax(1).detach()
    for sample, own, truth in zip(page.all("sample"), chances, data[0][1], strict=True):
        assert f"truth: class {truth} class {own.argmax()} {own.max():.2f}" in words(sample)


def test_names_stay_text(tmp_path, report):
    class Named(list):
        classes = (NASTY, "b", "c")

    model = nn.Sequential(OrderedDict(body=net(), **{NASTY: nn.Linear(3, 3)}))
    rules = [TRAIN_ALL, fl.Freeze("body", until=1), fl.Phase(NASTY, "*")]
    data = DataLoader(Named(zip(*batches(1)[0], strict=True)), 4)
    fit(out := tmp_path / "<b>&\udcff", 2, data, rules, model, validate=lambda _: {NASTY: 1})
    page = report(out)
    assert not page.facts["missing"]
    assert NASTY in page.map
    assert NASTY in page.states
    assert all(NASTY in words(part) for part in (*page.all("chart"), *page.all("sample")))
    boxed = [Label(NASTY, 0.5, (10, 5, 20, 10))]
    picture = np.zeros((20, 40, 1), np.uint8)
    samples = [Sample(picture=picture, predictions=boxed, source=NASTY), Sample(text=NASTY)]
    (out / "samples.json").write_bytes(encode(samples, 2))
    page = report(out)
    assert "left:25.00%;top:25.00%;width:50.00%;height:50.00%" in page.all("found")[0].get("style")
    assert all(NASTY in words(sample) for sample in page.all("sample"))


def test_an_unfinished_detector_gets_a_page_and_then_resumes(cli, tiny, report):
    cli(*tiny.train, "--out", tiny.run, "--steps", 2)
    before = contents(tiny.run)
    assert str(tiny.run / "report.html") in cli("report", tiny.run).out
    assert contents(tiny.run).items() > before.items()
    assert cli(*tiny.train, "--out", tiny.run, "--resume").status == 0
    page = report(tiny.run)
    assert "Verified" in page.verdict
    assert "resumed 1 time" in page.verdict
    assert page.map["0"] == ["frozen"] * 6
    assert all(re.fullmatch(r"m\d+", kind) for kind in page.map["3"])
    first = tiny.data.parent / (tiny.data.parent / "valid.txt").read_text().split()[0]
    _, x, y, w, h = map(float, first.with_suffix(".txt").read_text().split()[:5])
    place = map(float, re.findall(r":(-?[\d.]+)%", page.all("true")[0].get("style")))
    assert [n / 100 for n in place] == pytest.approx([x - w / 2, y - h / 2, w, h], abs=1e-3)
    shown = base64.b64decode(page.root.find(".//img").get("src").partition(",")[2])
    pixels = cv2.imdecode(np.frombuffer(shown, np.uint8), cv2.IMREAD_COLOR)
    assert np.abs(pixels.mean((0, 1)) - cv2.imread(str(first)).mean((0, 1))).max() < 2


def test_a_darknet_classifier_shows_its_classes_by_name(tmp_path, cli, report):
    made = colour_set(tmp_path / "set")
    assert cli("train", made.cfg, "--data", made.data, "--out", tmp_path / "run").status == 0
    samples = [words(sample) for sample in report(tmp_path / "run").all("sample")]
    assert len(samples) == 9
    assert all(re.fullmatch(r"✓ truth: (\w+) \1 .*_\1\.png", text) for text in samples)


def test_a_killed_run_is_shown_as_far_as_it_went(tmp_path, report):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "run", loss=crash_at(3), accumulate=1, checkpoint_every=2)
    page = report(tmp_path / "run")
    assert "has not finished" in page.verdict
    assert len(page.map["stem.0"]) == 3
    assert "made when the run ends" in page.text


def test_a_breach_is_at_the_top_and_on_its_layer(tmp_path, report):
    model = net()

    def meddle(engine):
        model.stem[0].weight.data += 1
        return {}

    rules = [TRAIN_ALL, fl.Freeze("stem")]
    with pytest.raises(fl.FrostlineError, match="found changed"):
        fit(tmp_path / "run", 3, None, rules, model, validate=meddle, validate_every=1)
    page = report(tmp_path / "run")
    assert not page.facts["ok"]
    assert re.search(r"BREACH.*stem\.0\.weight was frozen", page.verdict)
    assert "Verified" not in page.text
    assert (page.states["stem.0"], page.states["stem.1"]) == ("in breach", "frozen throughout")


@pytest.mark.parametrize(
    ("name", "content", "alarm"),
    [
        ("final.weights", None, "DAMAGED"),
        ("run.json", b'{"plan": 3}', "DAMAGED"),
        ("ledger.jsonl", b"\xff\n", "DAMAGED"),
        ("metrics.jsonl", b'[]\n{"step": 1, "loss": null, "scores": 2}\n{"st', ""),
        ("diary.jsonl", b'{"step": 0, "format": 1, "layers": [7]}\n', ""),
        ("diary.jsonl", b'{"step": 0, "format": 99}\n', ""),
        ("samples.json", b'{"format": 1, "samples": [{"picture": {"type": "svg+xml"}}]}', ""),
    ],
)
def test_a_damaged_run_still_gets_a_page(tmp_path, report, name, content, alarm):
    folder = shutil.copytree(STORED / "run-2-report", tmp_path / "run")
    flip(folder / name) if content is None else (folder / name).write_bytes(content)
    page = report(folder)
    assert [word for word in ("BREACH", "DAMAGED") if word in page.verdict] == [alarm] * bool(alarm)
    assert page.facts["missing"] or name == "final.weights"


@pytest.mark.parametrize("name", ["run-1", "run-1-phases", "run-2", "run-2-report"])
def test_released_runs_say_what_they_did_not_record(report, name):
    page = report(STORED / name)
    assert "Verified" in page.verdict
    assert "damaged" not in page.text
    assert page.map["0"] == ["frozen"] * 2 + ["moved" if "phases" in name else "frozen"] * 4
    assert ("did not record distances" in page.text) == (name != "run-2-report")
    assert bool(page.all("sample")) == (name == "run-2-report")


def test_a_run_that_began_without_a_diary_says_from_when_it_has_one(tmp_path, report):
    fit(out := tmp_path / "run", 2)
    (out / "diary.jsonl").unlink()
    fit(out, 3)
    page = report(out)
    assert "count from update 2" in page.text
    assert page.map["head"][:2] == ["moved"] * 2
    assert re.fullmatch(r"m\d+", page.map["head"][2])


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path, report):
    folder = shutil.copytree(STORED / "run-2-report", tmp_path / "run")
    line = '{"step": %d, "loss": %d, "rate": 0.1, "images": 4, "seconds": 1, "waiting": 0}\n'
    lines = (line % (step, 1 + 29 * (step == 70_001)) for step in range(1, 100_001))
    (folder / "metrics.jsonl").write_text("".join(lines))
    spans = ({"step": s + 50, "since": s, "moved": {"3": 1 + s % 100}} for s in range(0, 10**5, 50))
    opening = (folder / "diary.jsonl").read_text().splitlines()[0]
    (folder / "diary.jsonl").write_text("\n".join([opening, *map(json.dumps, spans)]))
    page = report(folder)
    assert (tmp_path / "page.html").stat().st_size < 150_000
    assert "20" in words(page.all("chart")[0]).split()
    assert set(page.map["0"]) == {"frozen"}
    assert len(page.map["3"]) == 100_000


def test_no_other_file_is_replaced(tmp_path, cli):
    folder = shutil.copytree(STORED / "run-2", tmp_path / "run")
    before = contents(tmp_path)
    for out in (folder / "final.weights", folder / "diary.jsonl", tmp_path):
        assert cli("report", folder, "--out", out).status == 2
    assert "holds no run" in cli("report", tmp_path / "absent").err
    assert contents(tmp_path) == before
