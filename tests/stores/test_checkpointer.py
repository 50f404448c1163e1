"""`Checkpointer` in S3: real s3fs, against moto's server."""

import pytest
import torch.distributed as dist

from shardwise._files import storage
from tests.checkpoint.test_checkpointer import job, run_to
from tests.harness.runs import ONE_TRANSPORT, assert_equal, state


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
