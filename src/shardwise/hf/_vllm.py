"""TRL's weight sync to vLLM, which must get full tensors with the adapters merged in."""

import functools
import sys
from typing import Any

from shardwise._checkpoint.iterating import iter_weights
from shardwise._modules import module_state

_MODULE, _METHOD = "trl.generation.vllm_generation", "_iter_named_params"


def install() -> bool:
    """Returns whether TRL is imported, and has the method from which each sync reads."""
    kind = getattr(sys.modules.get(_MODULE), "VLLMGeneration", None)
    stock = getattr(kind, _METHOD, None)
    if stock is None or hasattr(stock, "is_shardwise"):
        return stock is not None

    @functools.wraps(stock)
    def named_weights(self: Any) -> Any:
        return iter_weights(self.model) if module_state.units_under(self.model) else stock(self)

    vars(named_weights)["is_shardwise"] = True
    setattr(kind, _METHOD, named_weights)
    return True


def prepare(args: Any) -> None:
    """For a trainer with these arguments. TRL may have been imported after `shardwise.hf`."""
    if not install() and getattr(args, "use_vllm", False) and "trl" in sys.modules:
        raise RuntimeError(
            "use_vllm would send shards to vLLM, since this release of TRL has no "
            f"VLLMGeneration.{_METHOD}. Install TRL 1.21, or set use_vllm=False."
        )
