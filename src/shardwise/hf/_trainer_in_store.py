"""A Trainer whose `output_dir`, or the checkpoint that it resumes from, is a URL."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from shardwise._checkpoint.group import group_of, unwrapped
from shardwise._files import storage
from shardwise._files.storage import Location
from shardwise._files.urls import Url
from shardwise._patching import attributes
from shardwise.hf import _local_copies, _states
from shardwise.hf._stray_files import StrayFiles

_Stock: Any = transformers.Trainer

STATE = "trainer_state.json"
"""The file that Trainer writes last, which marks a checkpoint as complete."""


class InStore(_Stock):
    """While transformers writes or reads its own files, a local folder stands in for the URL."""

    _has_published = False
    _strays: StrayFiles | None = None
    """On the first rank of each host."""
    _stand_in: tuple[Path, Url] | None = None
    _resumed: tuple[str, Url, str | None] | None = None
    """The local folder that stands in for a checkpoint, its URL, and the best one that it names."""

    @functools.wraps(_Stock.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kind = transformers.TrainingArguments
        given = next((e for e in (*args, *kwargs.values()) if isinstance(e, kind)), None)
        if given is None or (url := _local_copies.url_in(given.output_dir, "output_dir")) is None:
            super().__init__(*args, **kwargs)
            return
        if given.push_to_hub:
            raise ValueError("push_to_hub needs a local output_dir. Switch it off for a URL.")
        with tempfile.TemporaryDirectory() as folder, attributes(given, output_dir=folder):
            super().__init__(*args, **kwargs)  # It makes the folder.
        self.args.output_dir = given.output_dir
        if self.is_local_process_zero():
            self._strays = StrayFiles(url)

    def _upload_strays(self) -> None:
        """Upload what callbacks have written to `output_dir`. All ranks call this."""
        with _local_copies.together(self.model, self.args.output_dir, "Trainer"):
            if self._strays is not None:
                self._strays.upload()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The callbacks' `on_save` runs in here, after the checkpoint."""
        self._has_published = False
        result = super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._has_published:
            self._upload_strays()
        return result

    def _place(self, path: Any, caller: str) -> Location:
        """What a path from the user or from transformers stands for."""
        found = storage.read_path(path, caller)
        if self._resumed and str(path) == self._resumed[0]:
            return self._resumed[1]
        if self._stand_in and isinstance(found, Path) and found.is_relative_to(self._stand_in[0]):
            return self._stand_in[1] / found.relative_to(self._stand_in[0]).as_posix()
        return found

    @contextlib.contextmanager
    def _local_output(self) -> Iterator[None]:
        """Have `output_dir` be a local folder, and then upload what is left in it."""
        if (url := _local_copies.url_in(self.args.output_dir, "output_dir")) is None:
            yield
            return
        with (
            _local_copies.for_writing(url, "output_dir", replaces=True) as folder,
            attributes(self, _stand_in=(Path(folder), url)),
            attributes(self.args, output_dir=folder),
        ):
            yield

    def save_state(self) -> None:
        with self._local_output():
            super().save_state()

    def save_metrics(self, *args: Any, **kwargs: Any) -> None:
        with self._local_output():
            if self._stand_in and self.is_world_process_zero():
                folder, url = self._stand_in
                _local_copies.download(url, folder, "all_results.json".__eq__)
            super().save_metrics(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> Any:
        with self._local_output():
            return super().create_model_card(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if not storage.is_url(self.args.output_dir):
            return super()._save_checkpoint(model, trial, *args, **kwargs)
        with self._local_output():
            super()._save_checkpoint(model, trial, *args, **kwargs)
            local = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            url = self._place(local, "output_dir")
            assert isinstance(url, Url)
            self._publish(local, url)
        self._has_published = True

    def _publish(self, local: Path, url: Url) -> None:
        """Upload every rank's files, then the one that completes the checkpoint, then rotate."""
        state = self.state
        group = group_of(unwrapped(self.model, "Trainer"), "Trainer", writes=True)
        with group.together():
            (local / STATE).unlink(missing_ok=True)
            _local_copies.upload(local, url)
            storage.remove_checkpoint(local)
            best = url.parent / f"checkpoint-{state.best_global_step}"
            if state.best_global_step and (best == url or (best / STATE).exists()):
                state.best_model_checkpoint = str(best)
        with group.together():
            if self.args.should_save:
                local.mkdir()
                state.save_to_json(local / STATE)
                _local_copies.upload(local, url)
                storage.remove_checkpoint(local)
                self._rotate(url.parent, {str(url), state.best_model_checkpoint})

    def _rotate(self, run: Url, kept: set[str | None]) -> None:
        """Remove the oldest checkpoints beyond `save_total_limit`, but none of the `kept`."""
        if (limit := self.args.save_total_limit or 0) > 0:
            found = _states.numbered(run, "checkpoint-")
            for each in [e for e in found if str(e) not in kept][: max(len(found) - limit, 0)]:
                storage.remove_checkpoint(each)

    def _best(self) -> Location:
        """The state has the best checkpoint's URL without the credentials of `output_dir`."""
        best, run = self.state.best_model_checkpoint, self._place(self.args.output_dir, "Trainer")
        own = run / best.rpartition("/")[2]
        return own if str(own) == best else self._place(best, "Trainer")

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._local_checkpoint(resume_from_checkpoint) as checkpoint:
            result = super().train(checkpoint, *args, **kwargs)
        self._upload_strays()
        run, best = self._place(self.args.output_dir, "Trainer"), self.state.best_model_checkpoint
        keeps_one = self.args.should_save and self.args.save_total_limit == 1
        if isinstance(run, Url) and keeps_one and best and self._best().parent == run:
            self._rotate(run, {best})  # As transformers does, once the training has ended.
        return result

    @contextlib.contextmanager
    def _local_checkpoint(self, given: Any) -> Iterator[Any]:
        if (url := _local_copies.url_in(given, "resume_from_checkpoint")) is None:
            yield given
            return
        own = (STATE, "scaler.pt", "rng_state.pth", f"rng_state_{self.args.process_index}.pth")
        with _local_copies.for_reading(url, own.__contains__) as folder:
            state = json.loads(Path(folder, STATE).read_bytes())
            best = state.get("best_model_checkpoint")
            # transformers forgets a best checkpoint that is not a local folder.
            if storage.is_url(best) and (url.parent / best.rpartition("/")[2] / STATE).exists():
                best = str(url.parent / best.rpartition("/")[2])
                text = json.dumps(state | {"best_model_checkpoint": folder})
                Path(folder, STATE).write_text(text)
            with attributes(self, _resumed=(folder, url, best)):
                yield folder

    def _load_scaler(self, checkpoint: Any) -> None:
        """This is the last step of resuming before the loop, so the state is loaded by now."""
        super()._load_scaler(checkpoint)
        if self._resumed and self.state.best_model_checkpoint == self._resumed[0]:
            self.state.best_model_checkpoint = self._resumed[2]
