"""Hold `FreezeCallback` against plain PyTorch, in each way that the `Trainer` sets FSDP2 up.

Two ranks train on CPUs. The script exits with 1 unless every case agrees and verifies.
"""

import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers.utils import logging

from frostline.run.verify import verify
from frostline.sources.loading import reopen
from tests.parallel.ranks import results
from tests.parallel.trainer_fsdp import by_hand, by_trainer

_SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}
_CASES: dict[str, dict[str, Any]] = {
    "tied": {},
    "untied": {"tied": False},
    "lora": {"lora": True},
    "lora-in-sharded-files": {"lora": True, "config": _SHARDED},
    "accumulating": {"accumulate": 2},
    "kept-gathered": {"config": {"reshard_after_forward": False}},
    "loaded-on-rank-0": {"config": {"cpu_ram_efficient_loading": True}},
    "sharded-files": {"config": _SHARDED},
    "recomputing": {"arguments": {"gradient_checkpointing": True}},
    "recomputing-by-fsdp": {"config": {"activation_checkpointing": True}},
    "bfloat16": {"arguments": {"bf16": True}},
    "best": {"arguments": {"load_best_model_at_end": True}},
}


def _check(rank: int, folder: str, name: str) -> list[str]:
    os.environ |= {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": "2"}
    warnings.simplefilter("ignore")
    logging.disable_progress_bar()
    case, out, found = _CASES[name], f"{folder}/{name}", []
    wanted = by_hand(**{key: case[key] for key in ("tied", "lora", "accumulate") if key in case})
    got = by_trainer(out, **case)
    error = max(float((got[key] - wanted[key]).abs().max()) for key in wanted)
    # The best checkpoint need not be the last, and Adam magnifies the rounding of bfloat16.
    if error > 1e-5 and name not in ("best", "bfloat16"):
        found.append(f"is {error:.1e} from plain PyTorch")
    for step in (2, 4):
        resumed = by_trainer(out, step, **case)
        if not all(resumed[key].equal(got[key]) for key in got):
            found.append(f"ends otherwise when resumed from update {step}")
    dist.barrier()
    verdict = verify(Path(out, "ledger"), reopen)
    return [*found, *verdict.breaches, *verdict.damage]


def main() -> None:
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or _CASES:
            try:
                found = results(2, _check, folder, name)[0]
            except Exception as error:
                found = ["".join(traceback.format_exception(error))]
            print(f"{name}: {'; '.join(found) or 'agrees'}", flush=True)
            has_failed |= bool(found)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
