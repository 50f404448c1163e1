"""Every private torch API that shardwise uses, so that a new torch has one file to break."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import fake_tensor
from torch.autograd.graph import Node
from torch.distributed import distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import _random as dtensor_random
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types as _optimizers_types
from torch.utils import _foreach_utils, _pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

# Modules

CALL = "_call_impl"
"""The method behind `module(...)`. It runs the module's hooks as well as its `forward`."""

APPLY = "_apply"
"""The method behind `to`, `cuda`, `half` and their like. It takes a function of one tensor."""

RunningStatsNorm = _NormBase
Convolution = _ConvNd


PARAMETERS, BUFFERS = "_parameters", "_buffers"


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameters_of(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)[PARAMETERS] = parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def tables_of(module: nn.Module) -> dict[str, Any]:
    """The attributes in which it keeps its parameters, buffers and children."""
    names = (PARAMETERS, "_buffers", "_non_persistent_buffers_set", "_modules")
    return {name: vars(module)[name] for name in names}


def weights_of_rnn(module: nn.RNNBase) -> list[Tensor] | None:
    """Those that it will hand to its kernel, or `None` if its next forward will list them anew."""
    if module._weights_have_changed():
        return None
    return [each for each in module._flat_weights if each is not None]


def pre_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def post_hooks_of(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


COMPILED = "_orig_mod"
"""Where the result of `torch.compile` keeps the module."""

EXTRA_STATE = "_extra_state"
"""The key of what `get_extra_state` returns."""

IS_PARAMETER = "_is_param"
"""The attribute that makes a tensor subclass count as an `nn.Parameter`."""


def around_next_iterator(loader: Any, context: Callable[[], Any]) -> None:
    """A `DataLoader` will make its next iterator inside this context."""

    def once() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = once


# Tensors

leaves_of: Callable[[Any], list[Any]] = _pytree.tree_leaves
map_leaves: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map
no_torch_function = _C.DisableTorchFunction
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
with_torch_function = _C._EnableTorchFunction
are_torch_functions_on: Callable[[], bool] = _C._is_torch_function_enabled
no_subclass_torch_function = _C.DisableTorchFunctionSubclass
is_wrapper_subclass: Callable[[object], bool] = is_traceable_wrapper_subclass
scale_all: Callable[[Sequence[Tensor], Tensor], object] = torch._foreach_mul_  # type: ignore[assignment]
add_all: Callable[[Sequence[Tensor], Sequence[Tensor]], object] = torch._foreach_add_  # type: ignore[assignment]
norm_all: Callable[..., list[Tensor]] = torch._foreach_norm  # type: ignore[assignment]
chunk_cat: Callable[..., Tensor] = torch._chunk_cat


TENSOR_DESCRIPTIONS = ("_has_compatible_shallow_copy_type", "_backward_hooks", "_version", "_base")


def name_of(func: Any) -> tuple[str, str]:
    """Of what `__torch_function__` gets: its name, and "__get__" or "__set__" for a property."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", ""), name
    return name, ""


def flatten(value: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The leaves, and what puts them into new containers of the same kinds."""
    leaves, spec = _pytree.tree_flatten(value)
    return leaves, lambda leaves: _pytree.tree_unflatten(list(leaves), spec)


def copy_all(
    targets: Sequence[Tensor], sources: Sequence[Tensor], *, non_blocking: bool = False
) -> None:
    """By dtypes: on CUDA, an older torch writes all targets in the dtype of the first."""
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group, non_blocking)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(counted_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def keeping_versions(tensors: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
    """What is done to these tensors inside does not count as an edit."""
    counted = tuple(each for each in tensors if not each.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor whose version moves with this one's."""
    with hidden():
        counter = tensor.detach()
        _C.TensorBase.data.__set__(counter, tensor.new_empty(0))
    return counter


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


# A step calls these for each weight or node, so they are not written in Python.
local: Callable[[Any], Tensor] = operator.attrgetter("_local_tensor")
"""This rank's part of a DTensor, outside autograd."""
local_of_shard: Callable[[Any], Tensor] = operator.attrgetter("shard._local_tensor")
all_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
counted_version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""`version`, for a tensor that is known not to be from inference mode."""


def dtensor(part: Tensor, mesh: Any, placements: Any, shape: Any) -> DTensor:
    """As `DTensor.from_local`, which would move an offloaded part to the mesh's device."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(shape, dtype=part.dtype, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), whole.dtype)
    return DTensor(part, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def local_or_self(tensor: Tensor) -> Tensor:
    return local(tensor) if isinstance(tensor, DTensor) else tensor


def like(template: Any, part: Tensor) -> DTensor:
    """A DTensor laid out as `template`, without the cost of `DTensor.from_local`."""
    spec = template._spec
    if part.dtype != spec.tensor_meta.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return DTensor(part, spec, requires_grad=False)


def are_laid_out_as(tensors: Sequence[Any], templates: Sequence[Any]) -> bool:
    for tensor, template in zip(tensors, templates, strict=True):
        if not isinstance(tensor, DTensor):
            return False
        own: Any = tensor._spec
        other = template._spec
        if own is not other and not (
            # DTensor's cache gives a result the first equal mesh that it has seen.
            (own.mesh is other.mesh or own.mesh == other.mesh)
            and own.placements == other.placements
            and own.tensor_meta[:2] == other.tensor_meta[:2]
        ):
            return False
    return True


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Any) -> Tensor:
        return pending.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def waited(value: Any) -> Any:
    """A plain tensor, if this is the pending result of one of DTensor's collectives."""
    return _Wait.apply(value) if isinstance(value, AsyncCollectiveTensor) else value


def finish_pending(value: Any) -> None:
    """Torch keeps a collective's result until somebody waits for it."""
    value = value._local_tensor if isinstance(value, DTensor) else value
    if isinstance(value, AsyncCollectiveTensor):
        value.trigger_wait()


def as_parameter(tensor: DTensor, requires_grad: bool) -> DTensor:
    """`nn.Parameter` of a new DTensor, without the milliseconds that each new shape costs there."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor.requires_grad_(requires_grad)  # type: ignore[return-value]


def replace_local(tensor: Any, values: Any) -> None:
    """What `tensor.data = values` should do to the inside of a DTensor, and does not."""
    tensor._local_tensor, tensor._spec = values._local_tensor, values._spec


def rebind(tensor: Any, values: Any) -> None:
    """Give a DTensor the memory, the dtype and the placements of another."""
    with hidden():
        _C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]
        replace_local(tensor, values)


@functools.lru_cache(maxsize=4096)
def box_in(shape: Any, mesh: Any, placements: Any) -> tuple[tuple[int, int], ...]:
    lengths, starts = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(zip(starts, lengths, strict=True))


def box_of(tensor: Any) -> tuple[tuple[int, int], ...]:
    """The start and length, along each dim, of this rank's part of a DTensor."""
    spec = tensor._spec
    return box_in(spec.shape, spec.mesh, spec.placements)


def empty_wrapper(
    kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Any:
    """An instance of a tensor subclass, without memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device(device))


CONVERT = torch.ops.aten._to_copy.default
"""The operator behind `Tensor.to`."""


def overloads_of(func: Any) -> list[Any]:
    """The operator overloads that a function from `torch.ops` stands for. None for any other."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return [getattr(func, name) for name in func.overloads()]
    return [func] if isinstance(func, torch._ops.OpOverload) else []


def name_of_operator(overload: Any) -> tuple[str, str]:
    """Its namespace and its name."""
    return tuple(overload._schema.name.split("::"))  # type: ignore[return-value]


def written_by(overload: Any) -> list[tuple[int | None, str]]:
    """The position, if it has one, and the name of each argument that the schema says it writes."""
    return [
        (None if each.kwarg_only else index, each.name)
        for index, each in enumerate(overload._schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping use their foreach kernels only for the classes on these lists."""
    for allowed in (_optimizers_types, _foreach_utils._foreach_supported_types):
        allowed.append(kind)


def mutates(overload: Any) -> bool:
    return overload._schema.is_mutable


@contextlib.contextmanager
def plain_as_replicated() -> Iterator[None]:
    """Torch's `implicit_replication`, which cannot be nested."""
    dispatcher = DTensor._op_dispatcher
    before, dispatcher._allow_implicit_replication = dispatcher._allow_implicit_replication, True
    try:
        yield
    finally:
        dispatcher._allow_implicit_replication = before


def hooks_of(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    return tensor._backward_hooks or {}


def move_hooks(old: Tensor, new: Tensor) -> None:
    """Hand over the dictionaries themselves, so that the hooks' handles still remove them."""
    if old._backward_hooks:
        new._backward_hooks, old._backward_hooks = old._backward_hooks, None
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
        old._post_accumulate_grad_hooks = {}


def may_be_in_a_graph(leaf: Tensor) -> bool:
    """Whether anything but its Python object refers to it, as a node of autograd's does."""
    is_plain = leaf.requires_grad and not is_wrapper_subclass(leaf)
    return is_plain and leaf._use_count() > 1  # type: ignore[attr-defined]


has_memory: Callable[[Tensor], bool] = _C._has_storage
"""False for sparse tensors, and for those of `torch.func` or a batched backward."""


from_capsule: Callable[[Any], Tensor] = _C._from_dlpack


def below_transforms(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` or a batched backward has wrapped this tensor."""
    functorch = _C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def is_unobserved() -> bool:
    """Whether no dispatch mode or transform of `torch.func` would see an operation."""
    return not _C._len_torch_dispatch_stack() and _C._functorch.peek_interpreter_stack() is None


class hidden:
    """Runs the engine's own operations, unseen by autograd, modes and `torch.func`."""

    __slots__ = ("grad", "rare", "torch_function")

    def __enter__(self) -> None:
        self.rare = None
        if (
            _C._len_torch_dispatch_stack()
            or torch.is_inference_mode_enabled()
            or _C._functorch.peek_interpreter_stack() is not None
        ):
            self.rare = contextlib.ExitStack()
            self.rare.enter_context(temporarily_clear_interpreter_stack())
            self.rare.enter_context(_disable_current_modes())
            if torch.is_inference_mode_enabled():
                self.rare.enter_context(torch.inference_mode(False))
        self.grad = torch.is_grad_enabled()
        _C._set_grad_enabled(False)
        self.torch_function = no_torch_function()
        self.torch_function.__enter__()

    def __exit__(self, *error: object) -> None:
        self.torch_function.__exit__(None, None, None)
        _C._set_grad_enabled(self.grad)
        if self.rare is not None:
            self.rare.close()


# Autograd

NO_TASK = -1
current_task: Callable[[], int] = _C._current_graph_task_id
current_node: Callable[[], Any] = _C._current_autograd_node
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr


def node_of(tensor: Tensor) -> Any:
    """`grad_fn`, whatever a subclass says."""
    return _C.TensorBase.grad_fn.__get__(tensor)


def is_node_of(node: Node, function: Any) -> bool:
    """Whether a call of this custom autograd Function made the node."""
    return isinstance(node, function._backward_cls)


def function_of(node: Node) -> type | None:
    """The custom autograd Function that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


def run_last(node: Any) -> None:
    """Of the nodes that are ready, autograd runs the one with the lowest number last."""
    node._set_sequence_nr(0)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward succeeds. If it fails, the callback is only freed."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def backward_into(leaf: Tensor, grad: Tensor) -> None:
    """`leaf.backward(grad)`, without a detour through the leaf's `__torch_function__`."""
    run: Any = torch.autograd.graph._engine_run_backward
    with torch.autograd.set_multithreading_enabled(False):
        run((leaf,), (grad,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def accumulates(leaf: Node) -> bool | None:
    """What the running backward does with a leaf's gradient.

    True: it goes to `.grad`. False: `autograd.grad` returns it. None: nobody asked for it.
    """
    try:
        return _C._will_engine_execute_node(leaf) or None
    except RuntimeError:
        return False


def accumulate_all(leaves: Sequence[Node]) -> list[bool | None]:
    """`accumulates` of each."""
    try:
        return [each or None for each in map(_C._will_engine_execute_node, leaves)]
    except RuntimeError:
        return list(map(accumulates, leaves))


def in_custom_function() -> bool:
    """`Function.apply` alone switches off forward-mode gradients and leaves inference mode off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@functools.cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(nodes: Sequence[Node]) -> list[tuple[Any, Any]]:
    """The nodes' `SavedTensor`s, each with what it holds. No unpack hook runs."""
    found: list[tuple[Any, Any]] = []
    for node in nodes:
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            try:
                saved = getattr(node, name)
                if not isinstance(saved, (tuple, list)):
                    shows = _SAVED_SHOW_DATA
                    data = getattr(saved, "data", None) if shows else _unpack_unhooked(node, name)
                    found.append((saved, data))
                elif _SAVED_SHOW_DATA:
                    found += [(one, getattr(one, "data", None)) for one in saved]
                else:
                    found += zip(saved, _unpack_unhooked(node, name), strict=True)
            except RuntimeError:  # They are freed already, or have hooks.
                continue
    return found


# An older torch shows a saved tensor only by unpacking it, which under checkpointing's hooks would
# recompute. There, unpack hooks are wrapped so that they refuse when it is we who ask.
_SAVED_SHOW_DATA = hasattr(_C._autograd.SavedTensor, "data")
_asking = threading.local()


def _unpack_unhooked(node: Node, raw_name: str) -> Any:
    custom = isinstance(node, torch.autograd.function.FunctionCtx)
    _asking.now = True
    try:
        return getattr(node, "saved_tensors" if custom else raw_name.removeprefix("_raw"))
    finally:
        _asking.now = False


def _push_guarded_hooks(hooks: Any) -> None:
    unpack = hooks.unpack_hook

    def guarded(packed: Any) -> Tensor:
        if getattr(_asking, "now", False):
            raise RuntimeError("This saved tensor has hooks.")
        return unpack(packed)

    _C._autograd._push_saved_tensors_default_hooks(hooks.pack_hook, guarded)


def guard_unpack_hooks() -> None:
    if not _SAVED_SHOW_DATA:
        torch.autograd.graph.saved_tensors_hooks.__enter__ = _push_guarded_hooks  # type: ignore[method-assign, assignment]


# The compiler

_frames = _C._dynamo.eval_frame
set_compiler: Callable[[Any], Any] = _frames.set_eval_frame
"""Sets what `torch.compile` calls for each new frame, or `None`. Returns what it was."""

COMPILED_CALL = "_compiled_call_impl"
"""What `module.compile()` sets."""


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` returned this."""
    return hasattr(function, "get_compiler_config")


def compiled_graphs() -> int:
    """How many the compiler has made."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def uses_cuda_graphs(compiler: Any) -> bool:
    """Of a function that `torch.compile` returned, or of what `set_compiler` takes."""
    if is_compiled(compiler):
        context = inspect.getclosurevars(compiler).nonlocals.get("self")
        compiler = getattr(context, "callback", None)
    while (inner := getattr(compiler, "_torchdynamo_orig_backend", None)) is not None:
        compiler = inner
    name = getattr(compiler, "compiler_name", None)
    if name == "inductor":
        from torch._inductor import config

        return compiler.config.get("triton.cudagraphs", config.triton.cudagraphs)
    return name == "cudagraphs"


def opaque(function: F, *, recursive: bool = True) -> F:
    """The compiler neither starts at this function nor traces into it, at no cost for a call."""
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if recursive else default)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> None:
    """While the compiler tries an operation on fake tensors: have it run that one eagerly."""
    raise torch._dynamo.exc.Unsupported(reason)


# Tracing and profiling

FAKE_LOGGER = fake_tensor.__name__
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_plain(value: object) -> bool:
    """A tensor of no subclass, or the fake one that stands for it in a plan."""
    return type(value) in (Tensor, fake_tensor.FakeTensor)


EFFICIENT_ATTENTION = torch.ops.aten._scaled_dot_product_efficient_attention.default
"""CUDA's memory-efficient kernel, which also runs on fake tensors of the CPU."""


class dispatching(TorchDispatchMode):
    """Hands each operator, with its arguments and keywords, to a function."""

    def __init__(self, run: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_torch_function():
            return self._run(func, args, kwargs or {})


def backward_under_modes(loss: Tensor) -> None:
    """`backward()` itself would switch off the function modes that a recomputation needs."""
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), False, False, (), True, accumulate_grad=True
    )


_UNPROFILED = contextlib.nullcontext()


def profiled(kind: str, name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in torch's profiler. It costs microseconds, so there is none while that is off."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return _UNPROFILED
    return torch.profiler.record_function(f"shardwise::{kind} ({name})")


def wrap_backward(wrap: Callable[[Any], Any]) -> None:
    torch.autograd._engine_run_backward = wrap(torch.autograd._engine_run_backward)


def wrap_steps(wrap: Callable[[Any], Any]) -> None:
    """The `step` of every optimizer's class, which torch hooks when it is first used."""
    base: Any = torch.optim.Optimizer
    hook, kinds = base.profile_hook_step, [base]
    base.profile_hook_step = staticmethod(lambda step: wrap(hook(step)))
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
        if getattr(vars(kind).get("step"), "hooked", False):
            kind.step = wrap(kind.step)


# Process groups

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather(output: Tensor, piece: Tensor, group: dist.ProcessGroup) -> dist.Work:
    return all_gather_single(output, piece, group=group, async_op=True)


def all_gather_together(
    pairs: Sequence[tuple[Tensor, Tensor]], group: dist.ProcessGroup
) -> list[dist.Work]:
    """Start all-gathers of (output, input) pairs as one launch."""
    if len(pairs) == 1:
        return [all_gather(*pairs[0], group)]
    with c10d._coalescing_manager(group, async_ops=True) as manager:
        for output, piece in pairs:
            all_gather(output, piece, group)
    return manager.works


def flattened(mesh: Any, names: tuple[str, ...]) -> Any:
    """These axes of a `DeviceMesh`, as one."""
    return mesh[names]._flatten() if len(names) > 1 else mesh[names[0]]


def mesh_without_groups(size: int) -> DeviceMesh:
    """One axis as its rank 0 sees it. It has no process group, and can place meta tensors."""
    options: dict[str, Any] = {"_init_backend": False}
    if "_rank" in inspect.signature(DeviceMesh).parameters:
        return DeviceMesh("cpu", list(range(size)), _rank=0, **options)
    mesh: Any = DeviceMesh("xla", list(range(size)), **options)  # Only that type asks for no rank.
    mesh.device_type, mesh._coordinate_on_dim = "cpu", [0]
    return mesh


def default_store() -> dist.Store:
    return c10d._get_default_store()


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    options = getattr(backend_of(group, device), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def set_timeout(group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> None:
    backend = backend_of(group, device)
    if hasattr(backend, "_set_default_timeout"):
        backend._set_default_timeout(timeout)
    elif "set_timeout" in vars(type(backend)):  # NCCL since torch 2.15.
        backend.set_timeout(timeout)


_OPTIONS_OF_ONE_GROUP = {
    *("split_from", "split_color", "global_ranks_in_group", "group_name", "group_desc"),
    *("lazy_init", "enable_reconfigure"),
}


def options_like(options: Any) -> Any:
    """For a new group: the settings in a backend's options, on a stream of high priority.

    `None` for a backend without such streams, as gloo is.
    """
    kind = type(options)
    if not hasattr(kind, "is_high_priority_stream"):
        return None
    new = kind()
    for name in set(dir(kind)) - _OPTIONS_OF_ONE_GROUP:
        if not name.startswith("_") and getattr(getattr(kind, name), "fset", None):
            setattr(new, name, getattr(options, name))
    new.is_high_priority_stream = True
    return new


def new_group(
    name: str,
    ranks: list[int],
    backend: str,
    timeout: timedelta,
    options: Any = None,
    device: torch.device | None = None,
) -> dist.ProcessGroup:
    """A group that only its members create. With a `device`, NCCL connects it there and then.

    `dist.new_group` names such a group by how many groups each member has made, which need not
    agree, and with a bound device it splits NCCL's communicator, which needs every rank.
    """
    if options is not None:
        options._timeout = timeout
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            ranks,
            dist.Backend(backend),
            default_store(),
            name,  # type: ignore[arg-type]
            backend_options=options,
            timeout=timeout,
            device_id=device,
            group_desc="shardwise",
        )
    finally:
        world.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def keep_seeds_apart(mesh: Any) -> None:
    """Else the first random operation on a device's DTensor gives all ranks rank 0's seed."""
    if mesh.device_type != "cpu" and not dtensor_random._rng_tracker:
        tracker = dtensor_random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
        dtensor_random._rng_tracker = tracker


def symmetric_empty(nbytes: int, device: torch.device, group: dist.ProcessGroup) -> Tensor:
    """Bytes in NCCL's symmetric memory. Every rank of the group calls this together."""
    import torch.distributed._symmetric_memory as symmetric

    symmetric.set_backend("NCCL")
    data = symmetric.empty(nbytes, dtype=torch.uint8, device=device)
    symmetric.rendezvous(data, group=group)
    return data


# Recording and replaying a constructor

negated_view: Callable[[Tensor], Tensor] = torch._neg_view


def posing_as_real(kind: Any, meta: Tensor) -> Any:
    """A meta tensor as a subclass, whose `__torch_dispatch__` is asked for its device.

    It keeps the meta device's dispatch keys, so torch refuses `real.data = tensor`, which would
    leave `real` without memory.
    """
    return Tensor._make_subclass(kind, meta, False, dispatch_device=True)


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, also for a tensor that has views. Attributes stay in place."""
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    _C._swap_tensor_impl(tensor, other)


def argument_names(overload: Any) -> list[str]:
    return [each.name for each in overload._schema.arguments]


def wrap_trunc_normal(wrap: Callable[[Any], Any]) -> None:
    """`nn.init.trunc_normal_`, however it was imported."""
    nn.init._no_grad_trunc_normal_ = wrap(nn.init._no_grad_trunc_normal_)


def cpu_generator_state(key: bytes, initial_seed_of: Tensor) -> Tensor:
    """A state that depends on 8 bytes of `key`, and keeps another state's `initial_seed()`.

    A state starts with the seed, and has the Mersenne Twister's words from byte 24. Seeding uses
    only 32 bits, so the rest of the key goes into the second word.
    """
    state = torch.Generator().manual_seed(int.from_bytes(key[:4], "little")).get_state()
    state[:8] = initial_seed_of[:8]
    state[32:36] = torch.tensor(list(key[4:8]), dtype=torch.uint8, device="cpu")
    return state


# Who else averages a parameter, and torchao's optimizers


def mark_as_fully_sharded(module: nn.Module) -> None:
    """Torch's `replicate` leaves such a module alone."""
    contract = importlib.import_module("torch.distributed._composable.contract")
    vars(module).setdefault(contract.REGISTRY_KEY, {})["fully_shard"] = contract.RegistryItem()


def ignored_by_ddp(wrapper: nn.Module) -> set[str]:
    return set(vars(wrapper).get("parameters_to_ignore", ()))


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


def orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Muon's Newton-Schulz iteration, with a group's settings. It overwrites a bf16 matrix."""
    from torch.optim._muon import _zeropower_via_newtonschulz

    settings = (group["ns_coefficients"], group["ns_steps"], group["eps"])
    return _zeropower_via_newtonschulz(matrix, *settings)


def muon_lr(lr: float, rule: str | None, shape: torch.Size) -> float:
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(lr, rule, shape)


def one_dim_later(placements: Any) -> tuple[Any, ...]:
    """For a stack of tensors that have these placements."""
    return tuple(
        type(each)(each.dim + 1, split_factor=each.split_factor)
        if hasattr(each, "split_factor")
        else (type(each)(each.dim + 1) if each.is_shard() else each)
        for each in placements
    )


def cut_order(placements: Any) -> list[int]:
    """The mesh axes that shard a DTensor, in the order in which they cut it."""
    axes = [axis for axis, each in enumerate(placements) if not each.is_replicate()]
    return sorted(axes, key=lambda axis: hasattr(placements[axis], "split_factor"))


# Function modes


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def top_function_mode() -> Any:
    """The innermost `TorchFunctionMode`, or `None`."""
    return torch.overrides._get_current_function_mode()


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def without_top_function_mode() -> contextlib.AbstractContextManager[Any]:
    return torch.overrides._pop_mode_temporarily()


# Torch's pipelines

_STAGES = "torch.distributed.pipelining.stage"
_SPLIT_BACKWARD = "torch.distributed.pipelining._backward"


def stage_class() -> Any:
    """The base of all stages, or `None` if the program has not imported pipelines."""
    return sys.modules[_STAGES]._PipelineStageBase if _STAGES in sys.modules else None


def _caller_in(module: str) -> Any:
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame


def running_stage() -> Any:
    """The stage whose forward this thread is in, if any."""
    frame = _caller_in(_STAGES)
    return None if frame is None else frame.f_locals.get("self")


def pipelines_backward() -> str:
    """Which of a stage's kinds of backward this thread is in, or an empty string."""
    frame = _caller_in(_SPLIT_BACKWARD)
    return "" if frame is None else frame.f_code.co_name


# Quantized weights

SAVE_TO_STATE_DICT = "_save_to_state_dict"


def remove_state_dict_hooks(module: nn.Module, package: str) -> None:
    """Remove those that the package has registered without keeping a handle."""
    for key, hook in list(module._state_dict_hooks.items()):
        if getattr(hook, "func", hook).__module__.startswith(package):
            del module._state_dict_hooks[key]


# Python


def before_thread_pools_close(action: Callable[[], None]) -> None:
    """Run `action` when the program ends, while a store's client can still use its thread pools.

    Python shuts those down before it waits for threads or runs `atexit`'s handlers, and has no
    public hook that is earlier. The last action to be registered runs first.
    """
    threading._register_atexit(action)  # type: ignore[attr-defined]
