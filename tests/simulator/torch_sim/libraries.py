"""Has libraries with a fixed list of devices treat the simulated one as they do a GPU."""

import os

import torch
import wrapt
from torch.utils._pytree import tree_any_only


def _adapt_accelerate(state):
    kind = state.PartialState
    prepare_backend, set_device = kind._prepare_backend, kind.set_device

    def prepare_simccl(self, cpu=False, sagemaker_dp=False, backend=None):
        if cpu or "LOCAL_RANK" not in os.environ:
            return prepare_backend(self, cpu, sagemaker_dp, backend)
        return backend or "simccl", state.DistributedType.MULTI_GPU

    def set_sim_device(self):
        if self.device is not None or self.distributed_type != state.DistributedType.MULTI_GPU:
            return set_device(self)
        self.device = torch.device("sim", self.local_process_index % torch.sim.device_count())
        torch.sim.set_device(self.device)

    kind._prepare_backend, kind.set_device = prepare_simccl, set_sim_device


def _adapt_trainer(training_args):
    training_args.is_torch_bf16_gpu_available = torch.sim.is_bf16_supported


def _adapt_hub_kernels(modeling_utils):
    """The hub has no kernels for this device."""
    kernelize = getattr(modeling_utils, "kernelize", None)
    modeling_utils.kernelize = lambda model, *args, **kwargs: (
        None if model.device.type == "sim" else kernelize(model, *args, **kwargs)
    )


def _load_through_host(load_file, _, args, kwargs):
    def load(filename, device="cpu", **options):
        if torch.device(device).type != "sim":
            return load_file(filename, device, **options)
        return {name: each.to(device) for name, each in load_file(filename, **options).items()}

    return load(*args, **kwargs)


def _adapt_safetensors(module):
    wrapt.wrap_function_wrapper(module, "load_file", _load_through_host)


def _compile_without_inductor(compile_with_inductor, wrapper, args, kwargs):
    """Inductor has no code for this device. Dynamo and AOTAutograd still do their part."""
    graph, inputs = args
    if tree_any_only(torch.Tensor, lambda each: each.is_sim, inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return compile_with_inductor(*args, **kwargs)


def register():
    wrapt.register_post_import_hook(_adapt_accelerate, "accelerate.state")
    wrapt.register_post_import_hook(_adapt_trainer, "transformers.training_args")
    wrapt.register_post_import_hook(_adapt_hub_kernels, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_adapt_safetensors, "safetensors.torch")
    wrapt.wrap_function_wrapper(
        torch._TorchCompileInductorWrapper, "__call__", _compile_without_inductor
    )
