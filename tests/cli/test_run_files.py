"""Commands that read back what a run wrote."""

import pytest
import torch

from frostline.cli.darknet_training import _best_score
from frostline.sources.darknet.network import Network
from frostline.sources.darknet.source import trained_task
from frostline.sources.darknet.weights import save_weights

LAYER = "[convolutional]\nfilters=3\nsize=1\nactivation=linear\n"


@pytest.mark.parametrize("key", ["dontload", "dontloadscales"])
def test_inference_reads_all_of_a_runs_weights_and_of_no_others(tmp_path, key):
    cfg, weights = tmp_path / "net.cfg", tmp_path / "final.weights"
    cfg.write_text(
        f"[net]\nwidth=4\nheight=4\nchannels=3\n{LAYER}batch_normalize=1\n{key}=1\n{LAYER}"
        "[avgpool]\n[softmax]\n"
    )
    save_weights(trained := Network(cfg), weights, 0)

    def is_read_whole():
        found = trained_task(cfg, weights).network.state_dict()
        return all(torch.equal(found[name], t) for name, t in trained.state_dict().items())

    with pytest.warns(UserWarning, match="dontload skips no bytes|has nothing for layers"):
        assert not is_read_whole()
    for name in ("run.json", "ledger.jsonl"):
        (tmp_path / name).touch()
    assert is_read_whole()


@pytest.mark.parametrize("damaged", ['{"step": 2, "sco', "[]"])
def test_the_best_score_is_found_beyond_a_damaged_line(tmp_path, damaged):
    lines = '{"step": 1, "scores": {"top1": 0.25}}', damaged, '{"step": 3, "scores": {"top1": 0.5}}'
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert _best_score(tmp_path) == 0.5
