"""`train` and `explain`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from frostline.cli.output import INTERRUPTED, Outcome, say
from frostline.data.prefetch import spare_cores
from frostline.engine.devices import choose_device
from frostline.engine.engine import Engine
from frostline.formats.darknet.job import detector_job
from frostline.formats.darknet.rules import rules
from frostline.formats.loading import load
from frostline.plan.rules import Freeze
from frostline.plan.seeding import seeded
from frostline.proof.digests import file_digest
from frostline.run.folder import require_free
from frostline.run.loop import run


def selectors(options: Sequence[str]) -> list[str]:
    """An option may be repeated, or hold several selectors between commas."""
    return [part.strip() for option in options for part in option.split(",")]


def train(
    net: Path,
    data: Path,
    weights: Path | None,
    out: Path,
    *,
    steps: int | None = None,
    freeze: Sequence[str] = (),
    clear: bool = False,
    seed: int = 0,
    device: str = "auto",
    fast: bool = True,
) -> Outcome:
    where = choose_device(device)
    require_free(out)
    with seeded(seed):
        network = load(net, weights)
    if clear:
        network.seen = 0
    sources = {"net": str(net), "data": str(data)}
    if weights:
        sources |= {"weights": str(weights), "weights_sha256": file_digest(weights)}
    job = detector_job(
        network,
        data,
        freeze=selectors(freeze),
        steps=steps,
        seed=seed,
        workers=spare_cores(where),
        sources=sources,
    )
    say(
        f"Training {net.name} on {where}: updates {job.first_step + 1} to {job.last_step}, "
        f"of {network.batch} images each."
    )
    for rule in job.rules:
        if isinstance(rule, Freeze):
            say(f"  {rule!r}")
    try:
        result = run(job, out=out, seed=seed, device=where, fast=fast, progress=True)
    except KeyboardInterrupt:
        final = out / job.final_name
        say(
            f"Interrupted. The weights so far are in {final}." if final.exists() else "Interrupted."
        )
        sys.exit(INTERRUPTED)
    lines = [f"Trained to update {result.steps} in {result.seconds:.0f} s. Weights: {result.final}"]
    if "map50" in result.scores:
        lines.append(f"mAP@0.5 on the valid list: {result.scores['map50']:.3f}")
    if result.frozen:
        lines.append(
            f"{result.frozen} frozen tensors kept every bit. Check: frostline verify {out}"
        )
    facts = {"steps": result.steps, "loss": result.loss, "seconds": round(result.seconds, 1)}
    facts |= result.scores
    return Outcome(
        "\n".join(lines), facts | {"frozen": result.frozen, "weights": str(result.final)}
    )


def explain(net: Path, freeze: Sequence[str]) -> Outcome:
    network = load(net)
    explanation = Engine(network, rules(network, selectors(freeze))).explain()
    return Outcome(explanation, explanation.data)
