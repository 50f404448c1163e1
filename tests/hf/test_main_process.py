"""Scripts that save inside `if is_main_process` write what they write under DDP."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.jobs import save_tiny
from tests.hf.test_launch import EXAMPLES, launch

pytestmark = [pytest.mark.needs("sentence_transformers"), pytest.mark.timeout(600)]

SCRIPT = Path(__file__).with_name("main_process.py")
DDP = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nuse_cpu: false\n"
FSDP = (EXAMPLES / "fsdp.yaml").read_text().replace("bf16", "'no'")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


def saved_by(config, folder, *arguments):
    (folder / "a.yaml").write_text(config)
    launch("a.yaml", folder, *arguments)
    return {str(e.relative_to(folder)): load_file(e) for e in folder.rglob("*.safetensors")}


@pytest.fixture(scope="module")
def under_ddp(base, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return saved_by(DDP, tmp_path_factory.mktemp("ddp"), SCRIPT, base)


@pytest.mark.slow
def test_unmodified(base, under_ddp, tmp_path):
    found = saved_by(FSDP, tmp_path, "-m", "shardwise.hf", SCRIPT, base)
    assert {"full/upload/model.safetensors", "embeddings/checkpoint-1/model.safetensors"} < {*found}
    torch.testing.assert_close(found, under_ddp)


def test_a_callback_makes_a_stock_trainer_beside_ours(base, under_ddp, tmp_path):
    found = saved_by(FSDP, tmp_path, SCRIPT, base, "imported")
    torch.testing.assert_close(found, {k: v for k, v in under_ddp.items() if k.startswith("full")})
