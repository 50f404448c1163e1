"""Two jobs in one local folder."""

import contextlib
import os

import pytest
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._files import weight_files
from shardwise._files.folder import Folder
from tests.harness.oracle import full, rank
from tests.harness.runs import ONE_TRANSPORT, first_rank_only

pytestmark = pytest.mark.ranks(2, **ONE_TRANSPORT)


def test_exports_of_different_files_do_not_stop_each_other(tmp_path):
    model = sw.shard(nn.Linear(4, 4))
    other = weight_files.staged(tmp_path / "a.safetensors", "model")
    with other if rank() == 1 else contextlib.nullcontext() as stage:
        if stage:
            (stage / "model.safetensors").write_text("theirs")
        dist.barrier()
        sw.export(tmp_path / "b.safetensors", model)
        sw.export(tmp_path, model)
        with pytest.raises(OSError, match="Another job is writing"):
            sw.export(tmp_path / "a.safetensors", model)
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == [f"{e}.safetensors" for e in ("a", "b", "model")]
    assert (tmp_path / "a.safetensors").read_text() == "theirs"


@pytest.mark.parametrize("reader", [0, 1])
def test_all_ranks_get_one_checkpoint_whenever_it_is_replaced(reader, tmp_path):
    model, has = sw.shard(nn.Linear(4, 4)), Folder.has
    for moment in range(8):
        folder, newer, left = tmp_path / f"{moment}", tmp_path / f"{moment}-newer", [moment]
        for step, path in enumerate((folder, newer)):
            nn.init.constant_(model.weight, step)
            sw.save(path, model, extra={"step": step})
        nn.init.constant_(model.weight, -1)

        def interrupted(*given, folder=folder, newer=newer, left=left):
            left[0] -= 1
            if left[0] == -1 and rank() == reader:  # What the end of another job's save does.
                old = list(folder.glob("shardwise-*"))
                for each in sorted(newer.iterdir(), reverse=True):
                    each.replace(folder / each.name)
                for each in old:
                    each.unlink()
            return has(*given)

        with pytest.MonkeyPatch.context() as patch, first_rank_only():
            patch.setattr(Folder, "has", interrupted)
            step = sw.load(folder, model, extra={"step": None})["step"]
        assert (full(model.weight) == step).all()
