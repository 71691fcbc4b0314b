"""Run the device checks and the device benchmark, and write their table. Nothing is downloaded.

    python -m benchmarks.gpu_check [--stand-in] [--small] [--print]

The table goes into docs/guides/devices.md, unless it is to be printed only.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import page
from frostline.engine.devices import accelerator

ROOT = Path(__file__).parents[1]
GUIDE = ROOT / "docs" / "guides" / "devices.md"
SECONDS_FOR_EACH_PART = 280


def run(arguments: list[str], is_emulated: bool) -> tuple[bool, list[str]]:
    """Run Python in a process of its own. Return whether it succeeded, and what it printed."""
    settings = {"FROSTLINE_TEST_DEVICE": "stand-in" if is_emulated else "real"}
    settings |= {"FROSTLINE_DEVICE": "auto", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            text=True,
            timeout=SECONDS_FOR_EACH_PART,
        )
    except subprocess.TimeoutExpired:
        return False, [f"stopped after {SECONDS_FOR_EACH_PART} s"]
    return not done.returncode, done.stdout.splitlines() or ["no output"]


def run_checks(is_emulated: bool, with_slow: bool = False) -> tuple[bool, list[str]]:
    patterns = ["check_*.py", "slow_*.py"] if with_slow else ["check_*.py"]
    files = sorted(str(path) for p in patterns for path in (ROOT / "tests" / "devices").glob(p))
    return run(["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files], is_emulated)


def main() -> None:
    is_emulated, device = "--stand-in" in sys.argv, accelerator()
    if is_emulated:
        hardware = f"The stand-in, on {page.hardware()}"
    elif device:
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        hardware = f"{name_of(device)}, with {page.hardware()}"
    else:
        sys.exit("PyTorch sees no accelerator. Try `make gpu-check GPU_CHECK_FLAGS=--stand-in`.")
    passed, report = run_checks(is_emulated, with_slow=True)
    if not passed:
        print(*report, sep="\n", file=sys.stderr)
    flags = [flag for flag in ("--stand-in", "--small") if flag in sys.argv]
    was_timed, table = run(["-m", "benchmarks.devices", *flags], is_emulated)
    lines = [*table, "", f"{hardware} Checks: {report[-1].rsplit(' in ', 1)[0]}."]
    writes = was_timed and "--print" not in sys.argv
    page.show("stand-in" if is_emulated else "accelerator", lines, writes, GUIDE)
    sys.exit(0 if passed and was_timed else 1)


if __name__ == "__main__":
    main()
