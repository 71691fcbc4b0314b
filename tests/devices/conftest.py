"""The files `check_*.py` run on an accelerator, in a process of their own. `make gpu-check`
adds `slow_*.py`.

`FROSTLINE_TEST_DEVICE` says on which: `stand-in`, or `real` for the one that the machine has.
"""

import os
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from frostline.engine.devices import choose_device
from frostline.tensors import transfers

IS_EMULATED = os.environ.get("FROSTLINE_TEST_DEVICE") == "stand-in"
if "FROSTLINE_TEST_DEVICE" in os.environ:
    # transformers would fetch kernels for the device, and knows none for the stand-in.
    os.environ["USE_HUB_KERNELS"] = "0"
if IS_EMULATED:
    from tests.devices import stand_in

    transfers.QUEUEING_DEVICES.add(stand_in.DEVICE.type)


@pytest.fixture
def device():
    """Unless a check says otherwise, the stand-in lacks float64 and a GPU does not use TF32."""
    found = choose_device("auto")
    assert found.type == torch.accelerator.current_accelerator().type
    with (
        stand_in.scope(float64=False) if IS_EMULATED else nullcontext(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "(?s).*deterministic")
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "ieee"
        yield torch.empty(0, device=found).device


@pytest.fixture
def tf32(device):
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "tf32"
    with stand_in.scope(float64=False, tf32=True) if IS_EMULATED else nullcontext():
        yield


@pytest.fixture
def counting(device):
    """A context whose `waits()` tells how often the host has waited for the device so far."""
    if not IS_EMULATED and device.type != "cuda":
        pytest.skip("only CUDA reports its waits")

    @contextmanager
    def on_stand_in(float64=False):
        with stand_in.scope(float64=float64) as used:
            yield SimpleNamespace(waits=lambda: used.to_host + used.blocking)

    @contextmanager
    def on_cuda():
        with warnings.catch_warnings(record=True, action="always") as said:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield SimpleNamespace(waits=lambda: sum("called a sync" in str(w) for w in said))
            finally:
                torch.cuda.set_sync_debug_mode("default")

    return on_stand_in if IS_EMULATED else on_cuda


@pytest.fixture
def emulator():
    if not IS_EMULATED:
        pytest.skip("this is about the stand-in")
    return stand_in
