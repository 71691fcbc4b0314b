"""The server that forks the ranks imports this once, so that no rank has to."""

import gc
from importlib import import_module

for name in (
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"),
    *("torch.distributed.run", "torch.testing._comparison", "pytest", "tests.support"),
    *("frostline.run.fit", "frostline.cli.app", "frostline.cli.train"),
    *("transformers.models.llama.modeling_llama", "peft"),
):
    import_module(name)
gc.freeze()  # A rank's collections would otherwise copy every page of these.
