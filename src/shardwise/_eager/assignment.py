"""`tensor.data = value` where either side is sharded, which torch gets wrong in silence."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise import _private
from shardwise._comm.mesh import is_partial, is_replicated
from shardwise._eager import alone, lineage_checks, views
from shardwise._eager.operators import Kind, Operator
from shardwise._engine.runtime import runtime_of
from shardwise._modules import late_parameters
from shardwise._weights.shard_tensor import ShardTensor, digest, lineage_of, marked
from shardwise._weights.unit import weight_of
from shardwise._weights.write_back import low_precision_edit

_SET_DATA = Operator(".data =", Kind.OTHER, digest("data"))


def check_owner(value: Tensor) -> None:
    """A DTensor from a file remembers the rank that saved it, and holds that rank's part."""
    if type(value) is not DTensor or is_replicated(value):
        return
    mesh = value.device_mesh
    with _private.hidden():
        ranks = mesh.mesh
        saver = int(ranks[tuple(mesh.get_coordinate() or ())]) if mesh.get_coordinate() else None
        is_other_job = mesh.size() > 1 and int(ranks.max()) >= dist.get_world_size()
    if saver is not None and (saver != dist.get_rank() or is_other_job):
        raise RuntimeError(
            f"This DTensor holds only the part that rank {saver} of {mesh.size()} had, and this is "
            f"rank {dist.get_rank()} of {dist.get_world_size()}. torch.save of a sharded state "
            "dict writes only the saving rank's shards. Save with shardwise.save, "
            "shardwise.export or shardwise.full_state_dict."
        )


def plain_copy(value: Tensor) -> Tensor:
    """A plain copy of a sharded tensor."""
    with _private.no_subclass_torch_function():
        check_owner(value)
        views.refresh(_SET_DATA, [value])
        if is_replicated(value):
            own = _private.local(value).detach()
            return own.clone() if views.is_view(value) else own
        return views.gathered(value, lineage_checks.agree_to_read(_SET_DATA, [value]))


def set_data(tensor: ShardTensor, value: Tensor) -> None:
    weight = weight_of(tensor)
    with _private.no_subclass_torch_function():
        is_computing = weight is not None and runtime_of(weight).computing
        if weight and is_computing and weight.is_cast_down and value.dtype == weight.dtype:
            raise low_precision_edit(weight)
        check_owner(value)
        is_alike = isinstance(value, ShardTensor) and value.device_mesh == tensor.device_mesh
        is_alike = is_alike and value.shape == tensor.shape and not views.is_view(value)
        is_alike = is_alike and (is_partial(tensor) or value.placements == tensor.placements)  # type: ignore[attr-defined]
        lineage = (
            lineage_checks.shared_lineage(value)
            if is_alike
            else lineage_checks.derived(
                _SET_DATA, [tensor, value], by_values=lineage_checks.is_users_copy(tensor)
            )
        )
        if lineage is not lineage_of(tensor):
            alone.before_writing([tensor], _SET_DATA.name)
        if is_alike or (isinstance(value, DTensor) and value.is_meta):
            new = _private.like(value, _private.local(value))
        else:
            full = plain_copy(value) if isinstance(value, DTensor) else value
            if weight is not None and full.shape != tensor.shape:
                runtime_of(weight).invalidate(weight.unit)
                return late_parameters.replace(weight, full)
            new = _laid_out(full, tensor)
        if weight is not None:
            with _private.hidden():
                new = _private.like(tensor, _private.local(new).contiguous())
            lineage_checks.end_hold(weight)
            runtime_of(weight).invalidate(weight.unit)
            weight.drift = None
        lineage.is_gradient |= lineage_of(tensor).is_gradient
        _private.rebind(tensor, new)
        lineage_checks.shared_lineage(marked(tensor, lineage))
    return None


def _laid_out(full: Tensor, template: DTensor) -> DTensor:
    with _private.hidden():
        value = DTensor.from_local(full.detach(), template.device_mesh, run_check=False)
        if full.shape == template.shape and not is_partial(template):
            value = value.redistribute(placements=template.placements)
        return value
