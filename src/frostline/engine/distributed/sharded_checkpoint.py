"""Write a checkpoint from all ranks at once, and hand one out a tensor at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from frostline._torch_compat import local_shard
from frostline.codecs import sharded_folders
from frostline.codecs.tensor_files import StoredTensors, commit_shards
from frostline.engine.checkpoint import Checkpoint
from frostline.engine.distributed.communicator import Communicator, raised_on_all_ranks
from frostline.errors import FormatError
from frostline.tensors.shards import is_shard, sharded_like

_SAVING, _LOADING = "saving a checkpoint", "loading a checkpoint"
_BYTES_IN_FILE = 2**26  # PyTorch's writer holds a whole file in memory, twice.


def write_shards(
    communicator: Communicator, saved: Checkpoint, path: Path, digests: Mapping[str, str]
) -> None:
    """Each rank writes its own rows, and rank 0 also all that is not sharded."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    tensors, about = saved.contents(digests)
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    place = communicator.run_on_main(_SAVING, lambda: str(sharded_folders.make_place(path)))
    ours, files, seen, size = {}, {}, set(), 0
    for name, tensor in sorted(tensors.items(), key=lambda item: not is_shard(item[1])):
        files[name] = 1 + size // _BYTES_IN_FILE
        size += tensor.nbytes // (communicator.world_size if is_shard(tensor) else 1)
        if not is_shard(tensor):
            if communicator.is_main:
                ours[name] = tensor.detach().to_dense().contiguous().clone()
        elif id(tensor) in seen:  # safetensors refuses two names for the same memory.
            ours[name] = sharded_like(tensor, local_shard(tensor).clone(), None)
        else:
            ours[name] = tensor.detach()
        seen.add(id(tensor))
    writer = HuggingFaceStorageWriter(place, files, save_distributed=True)
    try:
        save(ours, storage_writer=writer, process_group=communicator.group)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        text = f"{path}: cannot write: {cause}. What was saved before is whole. Free some space."
        raise raised_on_all_ranks(FormatError(text)) from None
    communicator.run_on_main(_SAVING, lambda: commit_shards(path, Path(place), shapes, about))


def share_lazily(communicator: Communicator, saved: Checkpoint | None) -> Checkpoint | None:
    """Return rank 0's checkpoint on every rank. Each tensor is sent when it is read, so all ranks
    must read the same ones in the same order."""

    def outline(saved: Checkpoint) -> dict[str, Any]:
        state = {label: list(parts) for label, parts in saved.state.items()}
        names = {"model": list(saved.model), "copies": list(saved.copies), "state": state}
        return vars(saved) | names

    def send(table: Callable[[Any], Mapping[str, Tensor]], name: str) -> Any:
        return communicator.broadcast(_LOADING, saved and table(saved)[name])

    def sent(table: Callable[[Any], Mapping[str, Tensor]], names: list[str]) -> StoredTensors:
        return StoredTensors({name: partial(send, table, name) for name in names})

    if not (fields := communicator.broadcast(_LOADING, saved and outline(saved))):
        return None
    found: dict[str, Any] = dict(fields)
    found["model"] = sent(lambda saved: saved.model, found["model"])
    found["copies"] = sent(lambda saved: saved.copies, found["copies"])
    found["state"] = {
        label: sent(partial(lambda label, saved: saved.state[label], label), parts)
        for label, parts in found["state"].items()
    }
    return Checkpoint(**found)
