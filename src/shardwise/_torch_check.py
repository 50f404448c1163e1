"""Checks at import that this torch has the private names that `_private` uses.

Without it, a missing name would fail in the middle of a job, perhaps on only some ranks.
"""

import functools
import importlib
import inspect

import torch

TESTED = "torch>=2.9,<2.17"

USED_IN_FUNCTIONS = {
    "torch": """
        _foreach_copy_ Tensor._version Tensor._is_view Tensor._base Tensor._make_wrapper_subclass
        Tensor._backward_hooks Tensor._post_accumulate_grad_hooks Tensor._use_count
        nn.Module._call_impl nn.Module._apply nn.Module._compiled_call_impl
        nn.RNNBase._weights_have_changed utils.data.DataLoader._get_iterator
        overrides._get_current_function_mode overrides._get_current_function_mode_stack
        overrides._pop_mode_temporarily
        optim.Optimizer.profile_hook_step nn.init._no_grad_trunc_normal_ Tensor._make_subclass
        ops.aten.add.Tensor._schema _ops.OpOverload _ops.OpOverloadPacket
        utils._foreach_utils._foreach_supported_types
    """,
    "torch._C": """
        _len_torch_dispatch_stack _set_grad_enabled _is_fwd_grad_enabled _will_engine_execute_node
        _autograd._push_saved_tensors_default_hooks _functorch.peek_interpreter_stack
        _functorch.is_functorch_wrapped_tensor _functorch.is_legacy_batchedtensor
        _swap_tensor_impl _functorch.get_unwrapped
        _FunctionBase._sequence_nr _FunctionBase._set_sequence_nr
        _dynamo.eval_frame._FrameAction _dynamo.eval_frame._FrameExecStrategy
        _dynamo.eval_frame.set_code_exec_strategy
    """,
    "torch.autograd": """
        _unsafe_preserve_version_counter _engine_run_backward graph._engine_run_backward
        Variable._execution_engine.queue_callback profiler._is_profiler_enabled
        Function._backward_cls Function._backward_cls._forward_cls
    """,
    "torch.optim._muon": "_zeropower_via_newtonschulz _adjust_lr",
    "torch.distributed.distributed_c10d": """
        _coalescing_manager _get_default_store _new_process_group_helper _world.pg_group_ranks
        ProcessGroup._get_backend ProcessGroup.bound_device_id
    """,
    "torch.distributed.tensor": """
        DTensor._local_tensor DTensor._spec DTensor._op_dispatcher._allow_implicit_replication
        DeviceMesh._flatten
        _random._rng_tracker _random.OffsetBasedRNGTracker
    """,
}
"""The private names, by module. Importing `_private` checks those that it uses at top level."""

_ON_A_MODULE = "_parameters _buffers _modules _forward_pre_hooks _forward_hooks _state_dict_hooks"


def _look_up_names() -> None:
    private = importlib.import_module("shardwise._private")
    for module, names in USED_IN_FUNCTIONS.items():
        for name in names.split():
            functools.reduce(getattr, name.split("."), importlib.import_module(module))
    probe = torch.nn.Module()
    for name in _ON_A_MODULE.split():
        getattr(probe, name)
    keywords = ("backend_options", "timeout", "device_id", "group_desc")
    new_group = inspect.signature(private.c10d._new_process_group_helper)
    new_group.bind(*range(6), **dict.fromkeys(keywords))


def check() -> None:
    if not torch.distributed.is_available():
        raise ImportError(
            f"shardwise needs torch.distributed, and torch {torch.__version__} was built without "
            "it. Install torch from its official wheels, or build it with USE_DISTRIBUTED=1."
        )
    try:
        _look_up_names()
    except (ImportError, AttributeError, TypeError) as error:
        raise ImportError(
            f"shardwise cannot use torch {torch.__version__}, whose private names are not those "
            f"that it knows: {error}. Upgrade shardwise, or install a torch that it is tested "
            f'with: pip install "{TESTED}"'
        ) from error


check()
