"""The package as users get it: installed elsewhere, and run under torchrun."""

import ast
import os
import re
import shutil
import sys
import time

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from examples import corpus
from tests.harness.commands import LAUNCHED_RANKS, ROOT, TORCHRUN, run
from tests.harness.devices import DEVICE
from tests.harness.models import llama
from tests.harness.oracle import built

LAYERS = """
    __main__ _cli lightning hf xla fsdp _planner _checkpoint _api _setup _hooks _parallel
    _transforms _optim _eager
    _modules _engine _weights _comm _spec _quantized _deferred _files _generators _hf_conventions
    _options _launching _patching _text _private _torch_check
""".split()  # noqa: SIM905


def falling_losses(output):
    losses = [float(each) for each in re.findall(r"loss (\d+\.\d+)", output)]
    return losses[-1] < losses[0] / 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, tmp_path):
    project, target = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], project)
        (what,) = project.glob("dist/*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
            run(["git", *command], project)
        what = f"git+{project.as_uri()}"
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    run([sys.executable, "-m", "pip", *install, what], tmp_path)
    assert (target / "shardwise" / "py.typed").exists()
    script = tmp_path / "train.py"
    check = f"assert sw.__file__.startswith({str(target)!r})\n"
    script.write_text((ROOT / "examples" / "minimal.py").read_text() + check)
    launcher = TORCHRUN if source == "wheel" else [sys.executable]
    assert falling_losses(run([*launcher, script], tmp_path, PYTHONPATH=str(target)))


@pytest.mark.device
def test_plain_python_is_one_rank_and_needs_no_extra():
    check = "assert model[0].weight.device_mesh.size() == 1\n"
    check += "import sys; assert 'transformers' not in sys.modules"
    code = (ROOT / "examples" / "minimal.py").read_text() + check
    assert falling_losses(run([sys.executable, "-c", code], ROOT))


@pytest.mark.device
def test_the_readmes_first_example(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    setup = """
import torch
from tests.harness.models import llama as MyModel
tokens = torch.randint(30, (2, 8), generator=torch.Generator().manual_seed(0))
loader = [{"input_ids": tokens, "labels": tokens}] * 10
torch.manual_seed(0)
"""
    (tmp_path / "train.py").write_text(f"{setup}{example}print(f'on {{model.device.type}}')")
    path = f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    assert f"on {DEVICE}" in run([*TORCHRUN, "train.py"], tmp_path, PYTHONPATH=path)
    assert (tmp_path / "runs/last/.metadata").exists()
    tokens = torch.randint(30, (2, 8), generator=torch.Generator().manual_seed(0))
    plain = built(llama)
    optimizer = torch.optim.AdamW(plain.parameters())
    for _ in range(10):
        plain(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    exported = type(plain).from_pretrained(tmp_path / "runs/model")
    losses = [each(tokens, labels=tokens).loss.item() for each in (exported, plain, built(llama))]
    assert abs(losses[0] - losses[1]) < 0.05 * (losses[2] - losses[1])


@pytest.mark.device
def test_the_demo_without_a_download_and_with_a_rank_killed(tmp_path):
    command = [*TORCHRUN, "--max-restarts=1", ROOT / "examples" / "finetune.py"]
    command += ["--steps=12", "--length=64", "--save-every=2"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = run([*command, "--out=unbroken"], tmp_path, **offline)
    assert "Could not download HuggingFaceTB/SmolLM2-135M" in output
    before, after = re.search(r"loss: (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before)
    assert f"on {LAUNCHED_RANKS} {DEVICE} ranks" in output
    assert re.search(rf"rank 0: {14 // LAUNCHED_RANKS} MiB .* against 14 MiB unsharded", output)

    def kill_a_rank(agent):
        while agent.poll() is None and not list(tmp_path.glob("broken/*/step-*/.metadata")):
            time.sleep(0.01)
        psutil.Process(agent.pid).children()[-1].kill()

    assert "Resumed after step" in run([*command, "--out=broken"], tmp_path, kill_a_rank, **offline)
    broken, unbroken = (
        tmp_path / name / "model/model.safetensors" for name in ("broken", "unbroken")
    )
    assert broken.read_bytes() == unbroken.read_bytes()


def test_xla_without_torch_xla_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", None)
    with pytest.raises(ImportError, match="pip install torch-xla"):
        import shardwise.xla  # noqa: F401


lines = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\0\ufeff")))


@given(
    lines,
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path_factory, lines, encoding, end):
    path = tmp_path_factory.getbasetemp() / "text"
    path.write_bytes(end.join(lines).encode(encoding))
    assert corpus.read_text(path) == "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("café", "latin-1"), *(("text", e) for e in ("utf-16", "utf-16-le", "utf-16-be", "utf-32"))],
)
def test_a_text_in_another_encoding_is_refused(text, encoding, tmp_path):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        corpus.read_text(tmp_path / "text")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def test_imports_run_downward_and_only_fsdp_imports_torchs():
    package = ROOT / "src" / "shardwise"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for name in imports_of(path):
            assert path.parent.name == "fsdp" or not name.startswith("torch.distributed.fsdp"), path
            if name.startswith("shardwise."):
                assert LAYERS.index(name.split(".")[1]) >= own, (path, name)


def test_the_engine_reads_in_one_direction():
    folder = ROOT / "src" / "shardwise" / "_engine"
    order = re.findall(r"^    (\w+)  ", (folder / "__init__.py").read_text(), re.MULTILINE)
    assert {*order, "__init__"} == {path.stem for path in folder.glob("*.py")}
    for index, own in enumerate(order):
        for name in imports_of(folder / f"{own}.py"):
            if name.startswith("shardwise._engine."):
                assert order.index(name.split(".")[2]) > index, (own, name)


def test_no_folder_below_the_parallelisms_knows_of_one():
    for folder in LAYERS[LAYERS.index("_setup") : LAYERS.index("_spec") + 1]:
        paths = (ROOT / "src" / "shardwise" / folder).rglob("*.py")
        for path in paths if folder != "_parallel" else ():
            assert not any(each.startswith("shardwise._parallel") for each in imports_of(path)), (
                path
            )


def test_importing_changes_nothing_outside_the_package():
    code = """
import gc, torch, torch.distributed.tensor.parallel, torch.distributed.checkpoint, torch._dynamo
from torch.nn.modules import module
from torch.optim import optimizer
from torch.utils import _foreach_utils

def state():
    owners = [torch.Tensor, torch.nn.Module, torch.optim.Optimizer, torch.autograd, torch.nn.init]
    owners += [torch.autograd.graph.saved_tensors_hooks, module, optimizer, _foreach_utils]
    size = lambda value: len(value) if isinstance(value, (list, dict)) else None
    found = {(id(o), k): (id(v), size(v)) for o in owners for k, v in vars(o).items()}
    return found, list(gc.callbacks)

before = state()
import shardwise, shardwise.fsdp
assert state() == before, set(state()[0].items()) ^ set(before[0].items())
shardwise.shard(torch.nn.Linear(1, 1))
assert state() != before
print("checked")
"""
    assert "checked" in run([sys.executable, "-c", code], ROOT)
