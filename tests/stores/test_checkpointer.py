"""`Checkpointer` in S3: real s3fs, against moto's server."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise._files import storage
from tests.checkpoint.test_checkpointer import job, run_to, small
from tests.harness.runs import ONE_TRANSPORT, assert_equal, start, state


@pytest.mark.needs("s3fs", "moto")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_run_resumes_and_keeps_its_last_checkpoints(store, bucket, tmp_path):
    store.connect()
    unbroken, url = job(), f"{bucket}/run"
    run_to(5, tmp_path, *unbroken)
    run_to(3, url, *job(), keep=2)
    resumed = job(1)
    assert run_to(5, url, *resumed, keep=2) == [3, 4]
    assert_equal(state(*resumed), state(*unbroken))
    dist.barrier()
    assert storage.names_in(storage.read_path(url, "test")) == ["step-00000004", "step-00000005"]


@pytest.mark.needs("s3fs", "moto")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_list_of_optimizers_is_saved_as_save_does(store, bucket):
    store.connect()

    def optimizers(model):
        matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [sw.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.1)]

    model, both = start(0, build=small, optimizer=optimizers)
    for _ in sw.Checkpointer(bucket, model, both, every=1).steps(1):
        model(torch.randn(4, 6)).sum().backward()
        for each in both:
            each.step()
    other, theirs = start(1, build=small, optimizer=optimizers)
    sw.load(f"{bucket}/step-00000001", other, theirs)
    for one, its_copy in zip(both, theirs, strict=True):
        assert_equal(state(other, its_copy), state(model, one))
