"""Accelerate has a fixed list of devices. This has it treat the simulated one as it does a GPU."""

import os

import torch
import wrapt


def _adapt(state):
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


def register():
    wrapt.register_post_import_hook(_adapt, "accelerate.state")
