"""`shardwise.Muon`: momentum on the shards, and each matrix orthogonalised on one rank."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from shardwise import _private
from shardwise._comm.communicator import Communicator
from shardwise._eager import lineage_checks
from shardwise._eager.operators import Kind, Operator
from shardwise._optim.whole_matrices import Matrix, WholeMatrices
from shardwise._weights.shard_tensor import digest
from shardwise._weights.unit import ShardedWeight, weight_of

_STEP = Operator("Muon's step", Kind.OTHER, digest("Muon"))
_SETTINGS = ("lr", "weight_decay", "momentum", "adjust_lr_fn")
"""Those that the constructor of torch's Muon checks."""


class _Update(NamedTuple):
    """One parameter's step. For a sharded one, the tensors are this rank's parts."""

    group: dict[str, Any]
    lr: float
    shape: torch.Size
    """Of a whole matrix."""
    values: Tensor
    grad: Tensor
    momentum: Tensor

    def begin(self) -> None:
        self.momentum.lerp_(self.grad, 1 - self.group["momentum"])
        self.values.mul_(1 - self.lr * self.group["weight_decay"])

    def direction(self, layer: int | None) -> Tensor:
        grad, momentum = _at(self.grad, layer), _at(self.momentum, layer)
        return grad.lerp(momentum, self.group["momentum"]) if self.group["nesterov"] else momentum

    def finish(self, layer: int | None, orthogonal: Tensor) -> None:
        lr = _private.muon_lr(self.lr, self.group["adjust_lr_fn"], self.shape)
        _at(self.values, layer).add_(orthogonal.to(self.values.device), alpha=-lr)


def _at(tensor: Tensor, layer: int | None) -> Tensor:
    return tensor if layer is None else tensor[layer]


class Muon(Optimizer):
    """`torch.optim.Muon`, with each matrix orthogonalised on one rank. Every rank steps.

        matrices = [p for p in model.model.layers.parameters() if p.dim() > 1]
        optimizer = shardwise.Muon(matrices, lr=0.02)

    It has the arguments, the state and the results of torch's. The momentum is sharded. A
    parameter with three dims, such as a mixture's experts, is a stack of separate matrices.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise RuntimeError(
                f"shardwise.Muon needs torch.optim.Muon, which torch {torch.__version__} lacks. "
                "Upgrade torch."
            )
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        for index, each in enumerate(group["params"]):
            if each.dim() not in (2, 3) or each.is_complex():
                name = weight.name if (weight := weight_of(each)) else f"parameter {index}"
                raise ValueError(
                    f"Muon takes real matrices and stacks of them, and {name} is {each.dtype} of "
                    f"shape {list(each.shape)}. Give it to another optimizer, such as AdamW."
                )
        # Torch checks the settings. In a step, only the ranks that own a matrix would raise.
        sample = torch.ones(1, 1, device="meta")
        torch.optim.Muon([sample], **{key: group[key] for key in _SETTINGS})
        if group["ns_steps"] >= 100 or len(group["ns_coefficients"]) != 3:
            raise ValueError("Muon needs ns_steps below 100, and three ns_coefficients.")
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        sharded: dict[Communicator, dict[ShardedWeight, _Update]] = {}
        for group in self.param_groups:
            lr = float(group["lr"])
            for parameter in (each for each in group["params"] if each.grad is not None):
                tensors, weight = self._tensors_of(parameter), weight_of(parameter)
                if weight is None:
                    _step_alone(_Update(group, lr, parameter.shape[-2:], *tensors))
                else:
                    parts = (_part(each, weight) for each in tensors)
                    update = _Update(group, lr, parameter.shape[-2:], *parts)
                    sharded.setdefault(weight.mesh.comm, {})[weight] = update
        for comm, updates in sharded.items():
            lineage_checks.agree(_STEP, [each.shard for each in updates])
            with comm.thread.held(), _private.hidden():
                _step_together(self._plan_for(comm, list(updates)), list(updates.values()))
        return loss

    def _tensors_of(self, parameter: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad, state = parameter.grad, self.state[parameter]
        assert grad is not None
        if grad.is_sparse:
            raise RuntimeError("Muon does not support sparse gradients.")
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(grad)
        return parameter, grad, state["momentum_buffer"]

    def _plan_for(self, comm: Communicator, weights: list[ShardedWeight]) -> WholeMatrices:
        """The last step's, unless other weights have gradients now."""
        plans = vars(self).setdefault("_plans", {})  # A copy of an optimizer has only its state.
        key = [(each.id, each.shape, each.shard.placements) for each in weights]
        if comm not in plans or plans[comm][0] != key:
            plans[comm] = key, WholeMatrices(weights, comm.axis(comm.members))
        return plans[comm][1]


def _part(tensor: Any, weight: ShardedWeight) -> Tensor:
    if getattr(tensor, "placements", None) != weight.shard.placements:
        raise RuntimeError(
            f"The gradient or the momentum of {weight.name} is not sharded as the weight is. "
            "Edit it in place, or assign one made with torch.zeros_like(weight)."
        )
    return _private.local(tensor)


def _step_alone(update: _Update) -> None:
    update.begin()
    for layer in range(len(update.values)) if update.values.dim() == 3 else [None]:
        direction = update.direction(layer).to(torch.bfloat16, copy=True)
        update.finish(layer, _private.orthogonalised(direction, update.group))


def _step_together(plan: WholeMatrices, updates: list[_Update]) -> None:
    def read(matrix: Matrix) -> Tensor:
        return updates[matrix.weight].direction(matrix.layer)

    def compute(matrix: Matrix, whole: Tensor) -> Tensor:
        return _private.orthogonalised(whole, updates[matrix.weight].group)

    def write(matrix: Matrix, part: Tensor) -> None:
        updates[matrix.weight].finish(matrix.layer, part)

    for update in updates:
        update.begin()
    plan.run(read, compute, write)
