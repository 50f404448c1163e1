"""The manual: its code runs, its links resolve, and the errors that it quotes exist.

A page's Python blocks run in order as one script, on real ranks, in an empty folder. There, a
tiny Llama lies in a local folder with the name of each hub model, so the code runs as printed.
"""

import ast
import contextlib
import copy
import io
import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import shardwise as sw
from tests.checkpoint import tiny_diffusers
from tests.harness.commands import ROOT, inside
from tests.harness.jobs import FSDP, launched, save_tiny, shared_tiny
from tests.harness.oracle import assert_same, full, is_sharded, rank, ranks
from tests.harness.published import publish
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, first_ranks

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    """Each block's text, after as many empty lines as give tracebacks the page's line numbers."""
    text = (DOCS / page).read_text()
    for found in FENCED.finditer(text):
        if found[1] == language:
            yield "\n" * text.count("\n", 0, found.start(2)) + found[2]


def run(page, after_each_block=lambda names: None):
    """The script's variables, and in `printed` its output."""
    names, printed = {"__name__": "__main__"}, io.StringIO()
    # As in a user's process, and not as the harness sets it up.
    torch.set_default_device(None)
    os.environ.pop("SHARDWISE_PACK_BELOW", None)
    # Later tests need the process group.
    with contextlib.redirect_stdout(printed), mock.patch.object(dist, "destroy_process_group"):
        for block in blocks(page, "python"):
            exec(compile(block, DOCS / page, "exec"), names)
            after_each_block(SimpleNamespace(**names))
    dist.barrier()
    return SimpleNamespace(**names, printed=printed.getvalue())


def commands(page):
    """The arguments of each `shardwise` command on a page."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("shardwise ")]


def output_of(arguments):
    """Runs the `shardwise` command in this process, which saves importing torch again."""
    with (
        mock.patch.object(sys, "argv", ["shardwise", *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        runpy.run_module("shardwise", run_name="__main__")
    return printed.getvalue()


def weights_of(model):
    return {name: full(each).detach().cpu().clone() for name, each in model.state_dict().items()}


def language_loss(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(input_ids=rows, labels=rows).loss.item()


def assert_adapter_has_trained(folder):
    adapter = load_file(f"{folder}/adapter_model.safetensors")
    assert any(each.any() for name, each in adapter.items() if "lora_B" in name)


@pytest.mark.ranks(1, 2, **ONE_TRANSPORT)
def test_getting_started(tmp_path):
    with inside(tmp_path):
        first = run("getting-started.md")
        again = run("getting-started.md")
        exported = load_file("runs/model/model.safetensors")
    losses = [float(each) for each in re.findall(r"loss (\S+)", first_ranks(first.printed))]
    assert len(losses) == 3 and losses[-1] < losses[0] / 2
    assert again.progress == {"step": 30} and not again.printed
    assert_equal(exported, weights_of(first.model))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_fine_tuning(tmp_path):
    pytest.importorskip("peft", "0.22")
    with inside(tmp_path):
        shared_tiny(HUB_MODEL, dtype=torch.bfloat16)
        page = run("guides/fine-tuning.md")
        assert language_loss("runs/model", page.rows) < language_loss(HUB_MODEL, page.rows)
        assert Path("runs/model/tokenizer.json").exists()
        assert_adapter_has_trained("runs/adapter")
    assert page.generated.shape[1] > page.prompt.input_ids.shape[1]
    dtypes = {(each.requires_grad, each.dtype) for each in page.lora.parameters()}
    assert dtypes == {(False, torch.bfloat16), (True, torch.float32)}


@pytest.mark.needs("diffusers")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_diffusers(tmp_path):
    with inside(tmp_path):
        original = tiny_diffusers.tiny("WanTransformer3DModel")
        publish(original, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers/transformer")
        page = run("guides/diffusers.md")
    assert not torch.equal(page.tuned.proj_out.weight, original.proj_out.weight.bfloat16().float())
    assert_same(dict(page.tuned.state_dict()), weights_of(page.model), rtol=0.01, atol=0)
    adapted = {k.replace("default_0", "default"): v for k, v in page.adapted.state_dict().items()}
    assert_equal(adapted, weights_of(page.lora))
    assert all(each.any() for name, each in adapted.items() if "lora_B" in name)
    assert page.adapted.peft_config["default_0"].lora_alpha == 16


@pytest.mark.needs("diffusers")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_diffusion_example(tmp_path):
    diffusers = tiny_diffusers.library()
    torch.set_default_device(None)
    with (
        inside(tmp_path),
        mock.patch.object(sys, "argv", ["diffusion_lora.py"]),
        mock.patch.object(dist, "destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(ROOT / "examples/diffusion_lora.py"))
    losses = [float(each) for each in re.findall(r"loss (\S+)", first_ranks(printed.getvalue()))]
    assert losses[-1] < losses[0]
    model = diffusers.FluxTransformer2DModel.from_pretrained(
        tmp_path / "runs/tiny-flux/transformer"
    )
    pipeline = diffusers.FluxPipeline(*[None] * 6, transformer=model)
    pipeline.load_lora_weights(tmp_path / "runs/flux-lora")
    assert model.transformer_blocks[0].attn.to_q.scaling == {"default_0": 2.0}


@pytest.mark.needs("trl")
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_accelerate_and_trainer(tmp_path):
    pytest.importorskip("peft", "0.22")
    with inside(tmp_path):
        shared_tiny(HUB_MODEL)
        # Each example is a job of its own.
        page = run("guides/accelerate-and-trainer.md", lambda names: launched(**FSDP))
        before = language_loss(HUB_MODEL, page.rows)
        assert language_loss("runs/loop", page.rows) < before
        assert language_loss("runs/trainer", page.rows) < before
        assert_adapter_has_trained("runs/sft-lora")
    assert is_sharded(page.trainer.model)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_checkpoints(tmp_path):
    with inside(tmp_path):
        first = run("guides/checkpoints.md")
        assert_equal(dict(first.plain.state_dict()), weights_of(first.model))
        # This run resumes at step 20, and repeats only the step that follows the last save.
        again = run("guides/checkpoints.md")
        assert again.scheduler.last_epoch == 21
        assert_equal(weights_of(again.model), weights_of(first.model))
        with first_rank_only() as is_first:
            if is_first:
                inspect, export = commands("guides/checkpoints.md")
                assert "0.weight" in output_of(inspect)
                output_of(export)
        for file in ("runs/small.safetensors", "runs/converted/model.safetensors"):
            assert load_file(file)["0.weight"].dtype == torch.bfloat16


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_large_models(tmp_path):
    with inside(tmp_path):
        page = run("guides/large-models.md")
    deferred = weights_of(page.model)
    assert not deferred["head.weight"].any()
    if page.model.head.weight.device.type == "cpu":
        torch.manual_seed(0)
        assert_equal(deferred, dict(page.MyModel().state_dict()))
    assert weights_of(page.fresh)["head.weight"].std().item() == pytest.approx(0.02, rel=0.2)
    assert_equal(weights_of(page.restored), deferred)
    for model in (page.model, page.fresh, page.restored):
        assert model(torch.randn(2, 32)).isfinite().all()
    with torch.device("meta"):
        without_init = page.MyModel()
    with pytest.raises(RuntimeError, match="deferred_init"):
        sw.shard(without_init)(torch.randn(2, 32))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_mixed_precision():
    page = run("guides/mixed-precision.md")
    outputs = {"model": torch.bfloat16, "half": torch.float16, "quantized": torch.bfloat16}
    for name, dtype in (outputs | {"custom": torch.float32, "mixed": torch.float32}).items():
        model = getattr(page, name)
        assert model(torch.randn(2, 64)).dtype == dtype, name
        assert {each.dtype for each in model.parameters()} == {torch.float32}
    untrained = page.loss_of(page.custom)
    assert page.loss_of(page.model) < untrained / 2 and page.loss_of(page.half) < untrained / 2


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_memory():
    page = run("guides/memory.md")
    assert page.smaller.peak_bytes < page.plan.peak_bytes / 2
    assert page.measured.parts.keys() == page.plan.parts.keys()
    assert page.measured.peak_bytes > 0


def test_the_commands_that_plan_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, fitting = commands("guides/memory.md")
    save_tiny(plain[1], max_position_embeddings=8192)
    assert json.loads(output_of([*plain, "--json"]))["left_out"] is None
    assert "shard(model" in output_of(fitting)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_parallelism():
    page = run("guides/parallelism.md")
    tokens = torch.arange(32).view(2, 16)
    untrained = page.build()(input_ids=tokens, labels=tokens).loss.item()
    for name, holders in {"hybrid": 2, "split": 4, "custom": 4, "combined": 4}.items():
        model = getattr(page, name)
        weight = model.model.layers[0].mlp.up_proj.weight
        assert weight.to_local().numel() * holders == weight.numel(), name
        assert model(input_ids=tokens, labels=tokens).loss.item() < 0.9 * untrained, name


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_long_sequences(tmp_path):
    with inside(tmp_path):
        shared_tiny(HUB_MODEL)
        page = run("guides/long-sequences.md")
    assert page.losses[-1] < page.losses[0]
    plain = page.MyModel()
    plain.load_state_dict(weights_of(page.own))
    plain(page.tokens).backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (page.own, plain)))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_experts(tmp_path):
    with inside(tmp_path):
        shared_tiny("Qwen/Qwen3-30B-A3B", "mixtral")
        page = run("guides/experts.md")
        assert language_loss("runs/model", page.tokens) < page.losses[0]
    assert page.own.experts.weight.grad.to_local().shape == (2, 8, 8)


@pytest.mark.ranks(4, **ONE_TRANSPORT)
def test_pipelines(tmp_path):
    (block,) = blocks("guides/pipelines.md", "python")
    assert (ROOT / "examples/pipeline.py").read_text().endswith(block.lstrip())
    with inside(tmp_path):
        page = run("guides/pipelines.md")
        entire = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(4)))
        sw.load("runs/pipeline", entire)
    for name, each in weights_of(page.module).items():
        assert_equal(each, entire.state_dict()[name])
    losses = [float(each) for each in re.findall(r"loss (\S+),", page.printed)]
    assert rank() < 3 or losses[-1] < losses[0]


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_accumulation():
    """Each section gives what one process gets from all ranks' microbatches."""
    states = []
    page = run("guides/accumulation.md", lambda names: states.append(weights_of(names.model)))
    plain = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
    plain.load_state_dict(states[0])
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    data = [None] * ranks()
    dist.all_gather_object(data, page.microbatches.cpu())

    def step(batches, max_norm=torch.inf):
        nn.functional.mse_loss(plain(torch.cat(batches)), torch.cat(batches)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return copy.deepcopy(dict(plain.state_dict()))

    assert_same(states[1], step(data), "accumulating")
    assert_same(states[2], step(data), "no_sync")
    held_out = page.held_out.cpu()
    expected = nn.functional.mse_loss(plain(held_out), held_out).item()
    assert page.held_out_loss == pytest.approx(expected, rel=1e-4)
    assert_same(states[4], step([data[0][:1], data[1][:2]], max_norm=1.0), "join")


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_weights(tmp_path):
    with inside(tmp_path):
        page = run("guides/weights.md")
        saved = torch.load("weights.pt")
    assert page.norms == first_ranks(page.norms) and bool(page.state) == (rank() == 0)
    assert_equal(saved, weights_of(page.model))
    assert saved["0.weight"].abs().max() <= 0.1 and not saved["0.weight"][3].any()
    assert torch.equal(saved["2.weight"], torch.eye(4, 32))
    average = weights_of(page.average)
    assert torch.equal(average["0.weight"], saved["0.weight"])
    assert not torch.equal(average["2.weight"], saved["2.weight"])


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_from_fsdp2(tmp_path):
    with inside(tmp_path):
        page = run("guides/from-fsdp2.md")
    assert_equal(weights_of(page.moved), weights_of(page.model))
    x = torch.randn(4, 8, 32)
    losses = [(each(x).cpu() + x).square().mean() for each in (page.moved, page.build())]
    assert losses[0] < 0.75 * losses[1]


def test_the_diffusion_case_has_the_planners_figures(monkeypatch):
    """Only the first row, since each takes seconds."""
    (command,) = commands("guides/diffusion-case.md")
    monkeypatch.chdir(ROOT)
    # Diffusers imports bitsandbytes, which would look for kernels on the hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    plan = json.loads(output_of([*command, "--json"]))
    row = f"| None | {len(plan['units'])} | {plan['peak_bytes'] / 2**30:.1f} |"
    assert row in (DOCS / "guides/diffusion-case.md").read_text()


def test_the_xla_guide_shows_the_example_that_the_xla_tests_run():
    (block,) = blocks("guides/xla.md", "python")
    _docstring, *example = ast.parse((ROOT / "examples/xla.py").read_text()).body
    assert list(map(ast.dump, ast.parse(block).body)) == list(map(ast.dump, example))


def test_every_guide_is_tested():
    own = "".join(each.read_text() for each in (ROOT / "tests").rglob("test_*.py"))
    guides = [f"guides/{each.name}" for each in (DOCS / "guides").iterdir()]
    assert [each for each in guides if f'"{each}"' not in own] == []


def strings_in_source():
    """Python's parser joins adjacent literals. An f-string gives the pieces between its fields."""
    for path in (ROOT / "src/shardwise").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield str(node.value)


def test_quoted_errors_are_in_the_source():
    """The code spans in the first column of errors.md's tables are fragments of messages."""
    cells = re.findall(r"^\| (`.*?) \|", (DOCS / "errors.md").read_text(), re.MULTILINE)
    fragments = [each for cell in cells for each in re.findall(r"`(.+?)`", cell)]
    source = "\0".join(strings_in_source())
    assert len(fragments) > 50
    assert [each for each in fragments if each not in source] == []


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def test_relative_links_resolve():
    broken = [
        f"{page.relative_to(ROOT)}: {os.path.relpath(path, ROOT)}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {path for path, _ in links(PAGES[0])}
    assert [each.name for each in PAGES[1:] if each not in linked] == []
