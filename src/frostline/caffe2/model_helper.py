"""`ModelHelper`, the object that a script builds its model on."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from frostline.caffe2 import native, scope
from frostline.caffe2._errors import NetError
from frostline.caffe2._net import as_list, recording_of
from frostline.caffe2._scoping import OPTIMIZERS_BY_TAG
from frostline.caffe2.core import BlobReference, Net, ScopedBlobReference
from frostline.caffe2.modeling.initializers import ExternalInitializer
from frostline.caffe2.modeling.parameter_info import ParameterInfo, ParameterTags
from frostline.caffe2.optimizer_context import DEFAULT_OPTIM
from frostline.errors import some
from frostline.nn.graph import Graph

_USUAL_ARGUMENTS = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False}


class ModelHelper:
    """Holds a `net`, the `param_init_net` that initialises it, and its parameters.

    `model.Op(...)` means `model.net.Op(...)`. With `init_params=False`, parameters are declared but
    not filled. With `param_model`, they are shared with that model. `arg_scope` has default
    keywords for all of `brew`'s helpers.
    """

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: Self | None = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.net = Net(self.name)
        self.init_params = init_params
        self.allow_not_known_ops, self.skip_sparse_optim = allow_not_known_ops, skip_sparse_optim
        self.arg_scope = _USUAL_ARGUMENTS | dict(arg_scope or {})
        if param_model is None:
            self.param_init_net = Net(f"{self.name}_init")
            self.params: list[BlobReference] = []
            self._computed_params: list[BlobReference] = []
            self._parameters_info: dict[str, ParameterInfo] = {}
        else:
            self._share_parameters(param_model)
        self.param_to_grad: dict[BlobReference, BlobReference] = {}
        self.grad_map: dict[BlobReference, BlobReference] = {}
        self.weights: list[BlobReference] = []
        self.biases: list[BlobReference] = []

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        if kind.startswith("_") or "net" not in vars(self):
            raise AttributeError(kind)
        return getattr(self.net, kind)

    def InitProto(self) -> Any:
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, gpu_id: int = 0, use_cudnn: bool = False) -> None:
        for net in (self.param_init_net, self.net):
            net.RunAllOnGPU(gpu_id, use_cudnn)

    def CreateDB(self, blob_out: str, db: Any, db_type: str, **kwargs: Any) -> BlobReference:
        """Add a database reader, which is opened when the init net runs."""
        return self.param_init_net.CreateDB([], blob_out, db=db, db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self,
        inputs: Any = (),
        outputs: Any = None,
        batch_size: int | None = None,
        db: Any = None,
        db_type: str = "leveldb",
        *,
        blob_out: Any = None,
        unused_blob_in: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Read batches from `db`, through a reader of its own, or from a reader in `inputs`."""
        if db is not None and not as_list(inputs):
            inputs = self.CreateDB(f"dbreader_{db}", db=db, db_type=db_type)
        outputs = blob_out or outputs
        return self.net.TensorProtosDBInput(inputs, outputs, batch_size=batch_size, **kwargs)

    def create_param(
        self, param_name: str, shape: Sequence[int], initializer: Any, tags: Any = None
    ) -> BlobReference:
        """Declare a parameter, or return the one that already has this name."""
        name = ScopedBlobReference(param_name)
        if known := self._parameters_info.get(name):
            if known.shape is not None and list(known.shape) != list(shape):
                raise NetError(
                    f"The parameter {name} has the shape {list(known.shape)}, so it cannot also "
                    f"have {list(shape)}. Give one of the two layers another name."
                )
            return known.blob
        initializer = initializer if self.init_params else ExternalInitializer()
        info = initializer.create_param(name, self.param_init_net, shape)
        by_tag, keys = OPTIMIZERS_BY_TAG.get() or {}, [*as_list(tags or ()), DEFAULT_OPTIM]
        info.optimizer = next((by_tag[key] for key in keys if key in by_tag), None)
        self._parameters_info[info.name] = info
        self.AddParameter(info.blob, tags)
        return info.blob

    def AddParameter(self, param: str, tags: Any = None) -> None:
        """Declare as a parameter a blob that is filled in some other way."""
        info = self.get_param_info(param)
        info.tags = as_list(tags or ())
        is_computed = ParameterTags.COMPUTED_PARAM in info.tags
        (self._computed_params if is_computed else self.params).append(info.blob)
        if ParameterTags.WEIGHT in info.tags:
            self.weights.append(info.blob)
        if ParameterTags.BIAS in info.tags:
            self.biases.append(info.blob)

    def get_param_info(self, param: str) -> ParameterInfo:
        if param not in self._parameters_info:
            self._parameters_info[str(param)] = ParameterInfo(None, BlobReference(param, self.net))
        return self._parameters_info[param]

    def GetParams(self, namescope: str | None = None) -> list[BlobReference]:
        """Return the trainable parameters in a name scope: by default the current; `""` is all."""
        return _within(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[BlobReference]:
        return _within(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[BlobReference]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def Validate(self) -> None:
        if twice := [name for name, times in Counter(self.params).items() if times > 1]:
            raise NetError(f"model.params has {some(twice)} more than once. Add each only once.")

    def AddGradientOperators(self, ys: Any) -> dict[BlobReference, BlobReference]:
        """Record the backward pass. `ys` lists the losses, or maps each to its gradient's blob."""
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(ys)
        backward = recording_of(self.net).backward
        assert backward is not None
        for param in self.params:
            if param in backward.leaves:
                self.param_to_grad[param] = self.get_param_info(param).grad = self.grad_map[param]
        return self.grad_map

    def GetOptimizationParamInfo(self, params: Iterable[str] | None = None) -> list[ParameterInfo]:
        """Return the `ParameterInfo` of each parameter that has a gradient."""
        if recording_of(self.net).backward is None:
            raise NetError("The model has no gradients. Call model.AddGradientOperators first.")
        chosen = self.params if params is None else params
        return [self.get_param_info(param) for param in chosen if param in self.param_to_grad]

    def as_torch_module(self) -> Graph:
        """Return the forward pass as an `nn.Module`, as `native.graph` does."""
        return native.graph(self)

    def _share_parameters(self, owner: Self) -> None:
        self.param_init_net, self.params = owner.param_init_net, owner.params
        self._computed_params = owner._computed_params
        self._parameters_info = owner._parameters_info


def _within(params: Iterable[str], namescope: str | None) -> list[Any]:
    prefix = scope.CurrentNameScope() if namescope is None else namescope
    prefix = f"{prefix.rstrip('/')}/" if prefix else ""
    return [param for param in params if param.startswith(prefix)]
