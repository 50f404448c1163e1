"""Accelerate, Trainer, TRL and PEFT jobs on shardwise, with the FSDP settings that they have.

    from shardwise.hf import Accelerator, Trainer    # accelerate launch --config_file fsdp.yaml

`python -m shardwise.hf SCRIPT` runs a script as it is, with these in place of the stock classes.
Import this before loading a model, or making `TrainingArguments`.
"""

from shardwise.hf import _fit

_fit.check()

from shardwise.hf import _accelerator, _patches  # noqa: E402
from shardwise.hf._accelerator import Accelerator  # noqa: E402
from shardwise.hf._trainer import Trainer, TrainerMixin  # noqa: E402

_accelerator.use_cpu_ranks()
_patches.install()

__all__ = ["Accelerator", "Trainer", "TrainerMixin"]
