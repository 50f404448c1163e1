"""Torch_xla's wrapper class, on our `shard`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardwise import _private
from shardwise._options import Precision
from shardwise._spec.units import read_units
from shardwise.xla import _spmd, _weights
from shardwise.xla._shard import check, is_new, shard_over


class SpmdFullyShardedDataParallel(nn.Module):
    """A script for torch_xla's class of this name moves over by changing its import.

        model = SpmdFullyShardedDataParallel(MyModel(), mesh=mesh)

    It shares the module's parameters, buffers and children, so their names stay as they were.
    Other attributes and methods reach the module.

    Args:
        shard_output: Takes an output and the mesh, for the module and each that the policy picks.
        auto_wrap_policy: Picks the units. The default is `units="auto"`.
        auto_wrapper_callable: Wraps each of those, with the other arguments as keywords.
        compute_dtype: Weights are gathered and computed in this. Shards keep their dtype.
        extra_data_axis: The batch is split over this axis too, and the weights are not.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: Any = None,
        shard_output: Callable[[Any, Any], object] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        compute_dtype: torch.dtype | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        layout = _spmd.read_mesh(mesh, extra_data_axis)
        precision = Precision(compute_dtype, cast_forward_inputs=True, master_weights=False)
        check(module, shard_output)
        if auto_wrapper_callable is not None and auto_wrap_policy is None:
            raise ValueError(
                "auto_wrapper_callable has nothing to wrap. Pass auto_wrap_policy too."
            )
        if auto_wrapper_callable is not None and not callable(auto_wrapper_callable):
            raise ValueError("auto_wrapper_callable is not a function that wraps a module.")
        if auto_wrap_policy is not None:
            chosen = set(filter(is_new, read_units(auto_wrap_policy, module)(module))) - {module}
            if any(each.is_meta for each in module.parameters()):
                _weights.move(module, layout, chosen)  # A block alone may not know its init.
            given = {"compute_dtype": compute_dtype, "extra_data_axis": extra_data_axis}
            options = {key: value for key, value in given.items() if value is not None}

            def wrap(inner: nn.Module) -> nn.Module:
                if auto_wrapper_callable is None:
                    shard_over(layout, inner, precision, shard_output, units=())
                    return inner
                return auto_wrapper_callable(
                    inner, mesh=layout.mesh, shard_output=shard_output, **options
                )

            _wrap_inside(module, dict.fromkeys(chosen), wrap)
        units = "auto" if auto_wrap_policy is None else ()
        shard_over(layout, module, precision, shard_output, units=units)
        vars(self).update(
            _private.tables_of(module), shardwise_wrapped=module, training=module.training
        )

    @property
    def module(self) -> nn.Module:
        return vars(self)["shardwise_wrapped"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        self.module.train(mode)
        self.training = mode
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        self.module.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """An outer module calls this, and not the above."""
        self.module._load_from_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "shardwise_wrapped" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "shardwise_wrapped" not in vars(self) or name in vars(self):
            return super().__setattr__(name, value)
        return setattr(self.module, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]


def _wrap_inside(
    module: nn.Module, wrapped: dict[nn.Module, Any], wrap: Callable[[nn.Module], nn.Module]
) -> None:
    """Children first. `wrapped` has a key for each module to wrap, which may have several names."""
    children = _private.children_of(module)
    for name, child in list(children.items()):
        if child is not None and wrapped.get(child) is None:
            _wrap_inside(child, wrapped, wrap)
            if child in wrapped:
                wrapped[child] = wrap(child)
        if wrapped.get(child) is not None:
            children[name] = wrapped[child]
