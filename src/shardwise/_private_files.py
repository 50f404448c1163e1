"""Private APIs of torch and torchao that checkpoints and the search for plain parameters use."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

LEAF_NUMBER = 2**64 - 1
"""The sequence number of every node that accumulates a leaf's gradient."""


def backward_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, bool]:
    """Of a call of autograd's entry: the roots, `inputs`, and whether gradients go to `.grad`."""
    inputs = args[4] if len(args) > 4 else kwargs.get("inputs", ())
    return args[0], inputs, bool(args[6] if len(args) > 6 else kwargs.get("accumulate_grad"))


OF_FSDP = ("FSDPParam", "FlatParameter")
"""The classes of FSDP2 and FSDP1 that hold what a module computes with."""


def averaged_by(holder: Any) -> list[Tensor]:
    """The plain parameters whose gradients an object of torch's DDP or FSDP averages."""
    kind = type(holder)
    if issubclass(kind, nn.parallel.DistributedDataParallel):
        return list(vars(holder).get("_module_parameters", ()))
    # `replicate` makes its DDP only at the first forward.
    if any(each.__module__ == "torch.distributed._composable.replicate" for each in kind.__mro__):
        return list(holder.parameters())
    if kind.__name__ == "FSDPParam" and "_unsharded_param" in vars(holder):
        return [holder._unsharded_param]
    if kind.__name__ == "FlatParameter":
        return [holder, *(getattr(holder, "_params", None) or ())]
    return []


def is_torchaos(optimizer: Optimizer) -> bool:
    """Whether it is one of torchao's Adams, which may quantize their moments."""
    packages = {each.__module__.partition(".")[0] for each in type(optimizer).__mro__}
    return "torchao" in packages and hasattr(optimizer, "_new_buffer")


def new_moment(optimizer: Any, parameter: Tensor, key: str) -> Tensor:
    """Zeros, in the form in which that optimizer keeps this moment of the parameter."""
    return optimizer._new_buffer(parameter, key == "exp_avg")
