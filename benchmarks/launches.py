"""Counts, on any device, the kernels that CUDA would launch and the bytes that they would copy.

Each operator that writes a tensor counts as one launch, except those that take lists of tensors.
For them, the rules below restate the conditions of torch's CUDA fast paths, from ForeachUtils.h,
MultiTensorApply.cuh and TensorShape.cu in ATen. Collectives are not counted as launches.
"""

import collections
import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise import _private

SENT_TO_EACH = {
    "_allgather_base_": lambda whole, piece, *_: piece.nbytes,
    "allgather_into_tensor_coalesced_": lambda wholes, pieces, *_: sum(e.nbytes for e in pieces),
    "_reduce_scatter_base_": lambda piece, *_: piece.nbytes,
    "alltoall_base_": lambda whole, *_: whole.nbytes // dist.get_world_size(),
}
FUSED_COPIES = ("_chunk_cat", "split_with_sizes_copy")
_COPIES = ("copy_", "_to_copy", "clone", "cat", "_foreach_copy_", *FUSED_COPIES)
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "resize_", "set_")

# The limits of one foreach launch when torch is built for CUDA 12. Those for CUDA 13 are higher.
_TENSORS_BY_LISTS = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}
_BLOCKS, _BLOCK_ELEMENTS = 320, 65536
_UPLOAD_AND_KERNEL = 2


def _is_dense(tensor):
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _geometry(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride if size != 1 else None) for size, stride in pairs]


def _foreach(name, lists):
    """On the fast path a launch takes tensors until either of its tables is full."""
    if name.startswith("_fused_"):
        lists = lists[:-1]  # An optimizer's step counts, which do not travel as an operand.
    dtypes = [{each.dtype for each in tensors} for tensors in lists]
    if name != "_foreach_copy_":  # Only a copy may have another dtype in each list.
        dtypes = [set().union(*dtypes)]
    is_fast = (
        all(len(each) == 1 for each in dtypes)
        and len({each.device for tensors in lists for each in tensors}) == 1
        and all(_is_dense(each) for tensors in lists for each in tensors)
        and all(list(map(_geometry, each)) == list(map(_geometry, lists[0])) for each in lists)
    )
    sizes = [each.numel() for each in lists[0] if each.numel()]
    if not is_fast:
        return len(sizes)
    most = _TENSORS_BY_LISTS[len(lists) + (not name.endswith("_"))]
    launches = tensors = blocks = 0
    for size in sizes:
        tensors += 1
        blocks += -(-size // _BLOCK_ELEMENTS)
        if blocks >= _BLOCKS:
            launches += blocks // _BLOCKS
            blocks %= _BLOCKS
            tensors = int(blocks > 0)
        if tensors == most:
            launches, tensors, blocks = launches + 1, 0, 0
    return launches + (blocks > 0)


def _cat(tensors, out):
    return 1 if all(each.dtype == out.dtype for each in tensors) else len(tensors)


def _chunk_cat(tensors, dim, chunks, out):
    casts = (tensors[0].dtype, out.dtype)
    if (
        (casts[0] == casts[1] or casts == (torch.bfloat16, torch.float32))
        and all(each.is_contiguous() for each in tensors)
        and _is_dense(out)
    ):
        return _UPLOAD_AND_KERNEL
    # The fallback fills and copies each tensor that needs padding, and then concatenates.
    return 2 * sum(each.shape[dim] % chunks > 0 for each in tensors) + _cat(tensors, out)


def _split_copy(source, outs):
    is_fast = all(_is_dense(each) and each.dtype == source.dtype for each in (source, *outs))
    return _UPLOAD_AND_KERNEL if is_fast else len(outs)


def _launches(name, args, written):
    if name.startswith(("_foreach_", "_fused_")):
        lists = [each for each in args if isinstance(each, list) and _tensors(each)]
        return _foreach(name, lists)
    if name == "_chunk_cat":
        return _chunk_cat(*args, written[0])
    if name == "split_with_sizes_copy":
        return _split_copy(args[0], written)
    if name == "cat":
        return _cat(args[0], written[0])
    return 1


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


@contextlib.contextmanager
def counting():
    """`with counting() as mode:` fills `mode.counts`, and `mode.launches` by operator."""
    # The engine hides its own operators from dispatch modes, and this one has to see them.
    unhidden = mock.patch.object(_private, "_disable_current_modes", contextlib.nullcontext)
    with unhidden, _Counter() as mode:
        yield mode


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.launches = collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # DTensor comes back here with its local tensors.
        if func.namespace == "fsdp":
            with self:  # FSDP2 wraps its copies in operators of its own, written in Python.
                keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return func.redispatch(keys, *args, **kwargs)
        result = func(*args, **kwargs)
        if func.namespace == "c10d":
            self.counts["collectives"] += 1
            others = dist.get_world_size() - 1
            self.counts["bytes on the wire"] += SENT_TO_EACH[name](*args) * others
        elif func.namespace == "aten":
            is_view = func.is_view or torch.Tag.inplace_view in func.tags
            if not is_view and not name.startswith(_NO_KERNEL):
                in_place = args[0] if name.endswith("_") else result
                self._count(name, args, _tensors(kwargs.get("out", in_place)))
        return result

    def _count(self, name, args, written):
        if nbytes := sum(each.nbytes for each in written):
            launches = _launches(name, args, written)
            self.launches[name] += launches
            self.counts["kernel launches"] += launches
            if name in _COPIES:
                self.counts["launches that copy"] += launches
                self.counts["bytes copied"] += nbytes
