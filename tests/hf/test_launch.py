"""Through the real `accelerate launch`."""

import json
import re
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwise.hf import __main__ as runner
from tests.harness.commands import LAUNCHED_RANKS, ROOT, run
from tests.harness.jobs import save_tiny

EXAMPLES = ROOT / "examples" / "hf"


def launch(config, folder, *arguments):
    command = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", config]
    command += ["--main_process_port=0", f"--num_processes={LAUNCHED_RANKS}", *arguments]
    return run(command, folder, with_errors=True, HF_HUB_OFFLINE="1")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.mark.device
@pytest.mark.parametrize(
    "name", ["loop", "trainer", pytest.param("sft_lora", marks=pytest.mark.needs("trl"))]
)
@pytest.mark.slow
def test_the_examples(name, base, tmp_path):
    output = launch(EXAMPLES / "fsdp.yaml", tmp_path, EXAMPLES / f"{name}.py", base)
    assert len(re.findall(r"shardwise: \w+ is .*sharded over", output)) == 1
    kind = peft.AutoPeftModelForCausalLM if "lora" in name else AutoModelForCausalLM
    trained = kind.from_pretrained(tmp_path / "runs" / name.replace("_", "-"), dtype=torch.float32)
    before = AutoModelForCausalLM.from_pretrained(base)
    text = torch.tensor([[23, 11, 8, 30, 18, 5, 13, 8, 6, 23, 30, 12, 22]])  # "the object is"
    assert trained(text, labels=text).loss < before(text, labels=text).loss
    assert "lora" not in name or any(v.any() for k, v in trained.named_parameters() if "_B" in k)


@pytest.mark.device
def test_a_script_as_it_is(base, tmp_path):
    config = (EXAMPLES / "fsdp.yaml").read_text().replace("bf16", "'no'")
    config += "  cpu_offload: true\n  fsdp_backward_prefetch_policy: BACKWARD_PRE\n"
    (tmp_path / "a.yaml").write_text(config)
    script = Path(__file__).with_name("unmodified.py")
    output = launch("a.yaml", tmp_path, "-m", "shardwise.hf", script, base, "--config_file", "x")
    # The launcher passes on neither of those two keys.
    assert re.search("LlamaForCausalLM is .*offloaded. No effect: backward_prefetch", output)
    found = json.loads((tmp_path / "found-0.json").read_text())
    tokens = torch.arange(48).view(8, 6)
    expected = AutoModelForCausalLM.from_pretrained(base)(tokens, labels=tokens).loss.item()
    assert found.pop("loss") == pytest.approx(expected, rel=1e-3)
    assert found == {
        "arguments": ["--config_file", "x"],
        "loaded": ["Unread"],
        "trained": ["ShardTensor"],
        "prepared": ["ShardTensor"],
    }


@pytest.mark.parametrize(("arguments", "code"), [([], 2), (["-h"], 0), (["no.py"], "no script")])
def test_bad_arguments(arguments, code):
    with pytest.raises(SystemExit, match=str(code)):
        runner.main(arguments)
