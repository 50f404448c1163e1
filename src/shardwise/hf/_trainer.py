"""`Trainer`, and the mixin for its subclasses."""

import json
import os
import sys
import warnings
from typing import Any

import torch
import transformers
from torch import nn

from shardwise._api.lookup import is_called_alone
from shardwise._checkpoint import hf_saving
from shardwise._checkpoint.export import export
from shardwise._checkpoint.group import unwrapped
from shardwise._checkpoint.load import load, load_part
from shardwise._checkpoint.save import save
from shardwise._files import dcp, storage
from shardwise._files.sources import ADAPTER
from shardwise._files.storage import Location
from shardwise._files.urls import Url
from shardwise._hooks import out_of_memory
from shardwise._patching import attributes
from shardwise.hf import _arguments, _local_copies, _saving, _states, _vllm
from shardwise.hf._accelerator import SHARED_FOLDER, Accelerator, said_to_trainer
from shardwise.hf._trainer_in_store import STATE, InStore

_Stock: Any = transformers.Trainer


class _Sharded(InStore):
    """The shared base of `Trainer` and `TrainerMixin`, so that a class may inherit from both."""

    _is_checkpointing = False

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if args.save_on_each_node:
            raise ValueError(f"save_on_each_node cannot be honoured. {SHARED_FOLDER}")
        if args.n_gpu > 1:
            raise ValueError(
                f"This one process has {args.n_gpu} GPUs. Start one for each, with "
                "`accelerate launch` or torchrun."
            )
        _vllm.prepare(args)
        token = said_to_trainer.set(_arguments.said_in(args))
        try:
            with (
                attributes(args, fsdp_plugin_args=None),
                attributes(sys.modules[_Stock.__module__], Accelerator=Accelerator),
            ):
                super().create_accelerator_and_postprocess()
        finally:
            said_to_trainer.reset(token)
        if not isinstance(self.accelerator, Accelerator):
            raise RuntimeError(
                f"{type(self).__name__} makes its own Accelerator, which would not shard. Launch "
                "with `-m shardwise.hf SCRIPT`."
            )
        if self.accelerator._sharder.settings.recompute and args.gradient_checkpointing:
            raise ValueError(
                "activation_checkpointing in fsdp_config and gradient_checkpointing in the "
                "training arguments would each recompute every block. Set one of them to false."
            )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self.accelerator._sharder.shard(model, trains=True)
        _saving.attach(model)

    def _wrap_model(self, model: nn.Module, training: bool = True, *_: Any, **__: Any) -> nn.Module:
        """Always prepare the model. Evaluation would skip it if a reference model is prepared."""
        return self.accelerator.prepare_model(model, evaluation_mode=not training)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # shardwise's clipping handles gradients on any meshes.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """All ranks retry with a smaller batch, also if one runs out of memory in its own loss."""
        # TRL divides its count of tokens by this, and `gather_for_metrics` has counted them once.
        counted_once = {"_tp_size": 1} if hasattr(self, "_total_train_tokens") else {}
        try:
            with attributes(self, **counted_once):
                return super().training_step(*args, **kwargs)
        except RuntimeError as error:
            runtime = self.accelerator._runtime()
            if self.args.auto_find_batch_size and runtime and out_of_memory.is_unseen(error):
                out_of_memory.tell_others(error, "backward", runtime)
            raise

    def _track_num_input_tokens(self, *args: Any, **kwargs: Any) -> None:
        """The ranks that share a batch count it once."""
        before, copies = self.state.num_input_tokens_seen, self.accelerator._sharder.settings.copies
        super()._track_num_input_tokens(*args, **kwargs)
        seen = self.state.num_input_tokens_seen - before
        self.state.num_input_tokens_seen = before + seen // copies

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(inputs) // self.accelerator._sharder.settings.copies

    # Saving
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the full model, whatever the state dict type. One rank may call this alone."""
        given = self.args.output_dir if output_dir is None else output_dir
        place = self._place(given, "save_model()")
        target = place if isinstance(place, Url) else given
        is_alone = not self._is_checkpointing and is_called_alone(self.model, "Trainer", target)
        if is_alone:
            with _local_copies.for_writing(target, "save_model()") as folder:
                super().save_model(folder, _internal_call=_internal_call)
            return
        with (
            _local_copies.together(self.model, target, "save_model()"),
            _local_copies.for_writing(target, "save_model()") as folder,
        ):
            self._save_together(place, folder, _internal_call)

    def _save_together(self, place: Location, folder: str, _internal_call: bool) -> None:
        """The weights go to `place`, and transformers' own files to the local `folder`."""
        state = None
        if self._is_checkpointing:
            with _local_copies.together(self.model, place, "save_model()"):
                if self.args.should_save:
                    self._clear(place)
        if type(self)._save is not _Stock._save:  # A subclass's own writer, as under FSDP.
            state = self.accelerator.get_state_dict(self.model)
        elif self._needs_export():
            export(place, self.model)

        def write(output_dir: Any = None, state_dict: Any = None) -> None:
            if self.args.should_save and state is None:
                self._save_beside_weights(folder)
            elif self.args.should_save:
                type(self)._save(self, folder, state_dict=state)

        with attributes(self, _save=write):
            super().save_model(folder, _internal_call=_internal_call)

    def _clear(self, folder: Location) -> None:
        """Remove an earlier run's files that this checkpoint will not overwrite."""
        patterns = [STATE, "optimizer.pt", "optimizer.bin", "pytorch_model_fsdp.bin"]
        patterns += [] if self._needs_export() else ["model*.safetensors*"]
        patterns += [".metadata", "shardwise-*"] if self.args.save_only_model else []
        if isinstance(folder, Url):  # There an export replaces nothing.
            patterns += ["*.safetensors*", f"*/{ADAPTER}"]
        for pattern in patterns:
            for path in folder.glob(pattern):
                path.unlink()

    def _needs_export(self) -> bool:
        is_wanted = self.accelerator._sharder.settings.exports or not self._is_checkpointing
        is_small = hf_saving.has_adapters(unwrapped(self.model, "save_model()"))
        return is_wanted or is_small or self.args.save_only_model or self.args.push_to_hub

    def _save_beside_weights(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)
        place = self._place(self.args.output_dir, "output_dir")
        with attributes(
            self.args, **({"output_dir": str(place)} if isinstance(place, Url) else {})
        ):
            torch.save(self.args, os.path.join(folder, "training_args.bin"))

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with attributes(self, _is_checkpointing=True):
            return super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer, extra = _states.inner(self.optimizer), {"scheduler": self.lr_scheduler}
        self.accelerator.wait_for_everyone()
        folder = self._place(output_dir, "output_dir")
        with _states.without_base(self.model, folder):
            save(folder, self.model, optimizer, extra=extra)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The next file marks the checkpoint complete.

    # Resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        run = self._place(self.args.output_dir, "output_dir")
        if resume_from_checkpoint is True:
            if (last := _last_complete(run)) is not None:
                resume_from_checkpoint = storage.address(last)
            elif isinstance(run, Url):  # For a local folder, transformers says this.
                raise ValueError(f"No valid checkpoint found in output directory ({run})")
        elif resume_from_checkpoint:
            folder = self._place(resume_from_checkpoint, "resume_from_checkpoint")
            if not _is_complete(folder):
                last = _last_complete(folder.parent, warns=False)
                raise ValueError(
                    f"{folder} is no complete checkpoint: it lacks a readable {STATE}."
                    + (f" The last complete one is {last}." if last else "")
                )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, model: Any = None) -> None:
        model = self.accelerator.prepare_model(self.model if model is None else model)
        folder = self._place(resume_from_checkpoint, "resume_from_checkpoint")
        if not _states.is_ours(folder):  # Ours loads with the optimizer.
            _load_weights(folder, model)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if checkpoint is None:
            return
        folder = self._place(checkpoint, "resume_from_checkpoint")
        optimizer = _states.inner(self.optimizer)
        if _states.is_ours(folder):
            with _states.without_base(self.model, folder):
                load(folder, self.model, optimizer, extra={"scheduler": self.lr_scheduler})
        elif _states.load_stock_optimizer(folder, self.model, optimizer):
            load_part(folder / "scheduler.pt", self.model, self.lr_scheduler)
        else:
            raise ValueError(
                f"{folder} has only the model, as save_only_model leaves it, so the optimizer and "
                "the schedule cannot be resumed. To start a new run from those weights, call "
                "shardwise.load(folder, trainer.model), and train without resume_from_checkpoint."
            )

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        _load_weights(self._best(), self.model)


def _load_weights(folder: Location, model: nn.Module) -> None:
    if _states.is_ours(folder):
        with _states.without_base(model, folder):
            # The export beside it is of the same step, and need not be compared.
            load(folder / dcp.METADATA if (folder / dcp.METADATA).exists() else folder, model)
    elif adapters := _adapters_in(folder, model):
        for file in adapters:
            load(file, model)
    else:
        is_published = any(folder.glob("*model*.safetensors"))
        load(folder if is_published else _states.stock_model(folder) or folder, model)


def _adapters_in(folder: Location, model: nn.Module) -> list[Location]:
    """The file of each of the model's adapters. PEFT gives all but "default" a folder."""
    names = getattr(unwrapped(model, "load()"), "peft_config", ())
    files = [(folder if name == "default" else folder / name) / ADAPTER for name in names]
    return files if any(each.exists() for each in files) else []


def _is_complete(folder: Location) -> bool:
    try:
        json.loads((folder / STATE).read_bytes())
    except (OSError, ValueError) as error:
        if isinstance(folder, Url) and not isinstance(error, (FileNotFoundError, ValueError)):
            raise  # An outage must not send the run back to an older checkpoint.
        return False
    return True


def _last_complete(folder: Location, *, warns: bool = True) -> Location | None:
    for each in reversed(_states.numbered(folder, "checkpoint-")):
        if _is_complete(each):
            return each
        if warns:
            warnings.warn(f"{each} was not saved to its end, and is passed over.", stacklevel=3)
    return None


class Trainer(_Sharded):
    """Transformers' `Trainer`, which shards its model with shardwise.

    trainer = shardwise.hf.Trainer(model, args, train_dataset=data)
    """


class TrainerMixin(_Sharded):
    """Makes any subclass of transformers' `Trainer` shard its model with shardwise.

    class SFTTrainer(shardwise.hf.TrainerMixin, trl.SFTTrainer):
        pass
    """
