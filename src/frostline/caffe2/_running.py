"""A created net: its operators are checked, and it can run."""

from collections.abc import Iterable

from frostline.caffe2._calls import Call
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import Net
from frostline.caffe2._ops import external_inputs
from frostline.caffe2._store import Store
from frostline.caffe2._training import Stages, Trainer


class Created:
    """A net without gradients or updates needs no engine: its operators are applied in turn."""

    def __init__(self, net: Net, store: Store, promised: Iterable[str] = ()) -> None:
        ops, self._store = net._listing(), store
        if net._backward is None and (loose := [op for op in ops if op.is_gradient]):
            raise NetError(
                f"{loose[0].type} cannot be read from a NetDef. Load the forward pass, and call "
                "AddGradientOperators on that."
            )
        trains = net._backward is not None or any(op.update for op in ops)
        self._stages = Stages(ops, net._backward) if trains else None
        self._calls = [] if trains else [Call(op) for op in ops]
        self._trainer: Trainer | None = None
        promised = list(map(str, promised))
        for blob, reader in external_inputs(ops).items():
            if blob not in store.blobs and blob not in promised:
                raise NetError(
                    f"In the net {net}, {reader} reads the blob {blob!r}, which is not in the "
                    "workspace. Run model.param_init_net, or feed it, before creating the net."
                )
        for blob in (*promised, *(blob for op in ops for blob in op.outputs)):
            store.blobs.setdefault(blob, None)

    def run(self) -> None:
        for call in self._calls:
            call.run(self._store)
        if self._stages is not None:
            trainer, self._trainer = self._trainer, None  # One that fails is left halfway.
            if trainer is None or not trainer.is_current():
                trainer = Trainer(self._stages, self._store)
            trainer.run()
            self._trainer = trainer
