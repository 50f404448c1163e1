"""`save_pretrained` on a prepared model, as scripts for DDP call it."""

import inspect
import types
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from shardwise import _hf_conventions
from shardwise._api.lookup import is_called_alone
from shardwise._api.state import full_state_dict
from shardwise._checkpoint import hf_saving
from shardwise._checkpoint.export import export
from shardwise._checkpoint.paths import refuse_mangled
from shardwise._hooks.saving import transformers_save
from shardwise._modules import module_state
from shardwise.hf import _local_copies

_FOR_DDP = ("is_main_process", "save_function", "state_dict")


def attach(model: nn.Module) -> None:
    for module in model.modules():
        if hf_saving.is_transformers(module) or hf_saving.is_peft(module):
            state = module_state.find(module)
            methods = state.calls.own_methods if state is not None and state.units else vars(module)
            methods.setdefault("save_pretrained", types.MethodType(save_pretrained, module))


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """If all ranks call this without a state dict, it is `export`."""
    stock = types.MethodType(type(model).save_pretrained, model)
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    given |= given.pop("kwargs", {})
    refuse_mangled(given.get("save_directory"), "save_pretrained()")
    state = given.get("state_dict")
    is_sharded = state is None and any(isinstance(each, DTensor) for each in model.parameters())
    if is_sharded and not is_called_alone(model, "save_pretrained()", given["save_directory"]):
        options = {key: value for key, value in given.items() if key not in _FOR_DDP}
        if options.keys() <= {"save_directory", "safe_serialization"} and all(options.values()):
            return export(given["save_directory"], model)
        state = full_state_dict(model)
        given |= {"state_dict": state, "is_main_process": bool(state)}
        with _local_copies.together(model, given["save_directory"], "save_pretrained()"):
            return _save_as_stock(model, stock, given)
    return _save_as_stock(model, stock, given)


def _save_as_stock(model: Any, stock: Any, given: dict[str, Any]) -> Any:
    if given.get("state_dict") == {} and hf_saving.has_adapters(model):
        return None  # The other ranks' share of `get_state_dict`, in which PEFT would look.
    with _local_copies.for_writing(given["save_directory"], "save_pretrained()") as folder:
        given["save_directory"] = folder
        if _hf_conventions.is_transformers_save(stock):
            return transformers_save(model, stock, **given)
        return stock(**given)
