"""Real torch_xla on four CPU devices, against one plain process. `make test-xla` runs these."""

import copy
import dataclasses
import functools
import json
import os
import pickle
import re
import runpy
import sys

import pytest
import torch
import torch_xla
from torch import nn
from torch.nn import functional
from torch_xla.debug import metrics
from torch_xla.distributed import spmd
from torch_xla.distributed.fsdp import checkpoint_module, wrap

import shardwise as sw
from shardwise.xla import SpmdFullyShardedDataParallel as Wrapper
from shardwise.xla import shard
from tests.harness.commands import ROOT, run
from tests.harness.oracle import BF16, assert_same, built
from tests.harness.published import contents, tiny

torch_xla.runtime.use_spmd()
AXES = {"fsdp": (4,), "fsdp tensor": (2, 2), "dcn fsdp": (2, 2)}


def mesh_of(axes):
    return spmd.Mesh(list(range(4)), AXES[axes], tuple(axes.split()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(8, 7)

    def forward(self, x, labels):
        logits = self.head(self.blocks(x))
        return {"loss": nn.functional.cross_entropy(logits.float(), labels), "logits": logits}

    def width(self):
        return self.head.in_features


BUILD = {"mlp": lambda: built(Mlp), "llama": lambda: tiny("llama", vocab_size=52)}


def batch_for(model, seed):
    numbers = torch.Generator().manual_seed(seed)
    if hasattr(model, "config"):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(50, (8, 6), generator=numbers))
    return {"x": torch.randn(8, 8, generator=numbers), "labels": torch.arange(8) % 7}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def train(model, optimizer, steps, microbatches=1, between=lambda: None):
    seen = []
    for step in steps:
        for index in range(microbatches):
            loss = model(**batch_for(model, 10 * step + index))["loss"]
            loss.backward()
            if microbatches > 1:
                torch_xla.sync()
                between()
        norm = sw.clip_grad_norm_(model, 0.5)
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        seen += [loss.item(), norm.item()]
    return seen


def on_cpu(model):
    return {name: each.cpu() for name, each in model.state_dict().items()}


def spec(tensor):
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def share(tensor):
    """Of the tensor, on the first device."""
    torch_xla.sync(wait=True)
    return torch_xla._XLAC._get_local_shards([tensor])[0][0][0].numel() / tensor.numel()


def assert_sharded(model, optimizer, devices):
    for each in model.parameters():
        states = [v for v in optimizer.state.get(each, {}).values() if v.dim()]
        for tensor in (each, *states, *([] if each.grad is None else [each.grad])):
            assert spec(tensor) == spec(each) and share(tensor) < 1.2 / devices


def check(name, make, steps=2, microbatches=1, devices=4, **tolerance):
    plain, model = BUILD[name](), make(BUILD[name]())
    optimizer = adamw(model)
    look = functools.partial(assert_sharded, model, optimizer, devices)
    found = train(model, optimizer, range(steps), microbatches, look)
    assert_same(found, train(plain, adamw(plain), range(steps), microbatches), **tolerance)
    assert_same(on_cpu(model), on_cpu(plain), **tolerance)
    look()
    return model, optimizer


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("name", BUILD)
def test_parity(name, axes, microbatches):
    mesh, marks = mesh_of(axes), {}

    def make(model):
        if "tensor" in axes:
            tied = name == "llama"
            model.to("xla").tie_weights() if tied else model.to("xla")
            for key, each in model.named_parameters():
                if re.search(r"up(_proj)?\.weight", key):
                    spmd.mark_sharding(each, mesh, ("tensor", "fsdp"))
                    marks[key] = spec(each)
        return shard(model, mesh=mesh)

    model, _ = check(name, make, 2, microbatches, mesh.shape()["fsdp"])
    assert {key: spec(model.get_parameter(key)) for key in marks} == marks
    assert name == "mlp" or model.lm_head.weight is model.model.embed_tokens.weight
    logits = model(**batch_for(model, 0))["logits"]
    assert spec(logits).startswith("{devices=[2,1" if "tensor" in axes else "{devices=[4,1")


def test_steady_steps_compile_nothing_and_gather_in_bf16():
    model, optimizer = check("mlp", functools.partial(shard, precision="bf16"), 3, **BF16)
    metrics.clear_all()
    train(model, optimizer, range(3, 6))
    assert metrics.metric_data("CompileTime") is None and metrics.metric_data(
        "ExecuteReplicatedTime"
    )
    assert not [name for name in metrics.counter_names() if re.match("aten::(?!_local)", name)]
    model(**batch_for(model, 0))["loss"].backward()
    program = torch_xla._XLAC._get_xla_tensors_hlo([each.grad for each in model.parameters()])
    assert "opt-barrier" in program and re.search(r"bf16\S+ dot\(", program)
    assert {each.dtype for each in model.parameters()} == {torch.float32}


def test_recompute_runs_a_block_again_with_its_dropout_and_buffers():
    check("llama", functools.partial(shard, recompute=True))

    def gradients(recompute):
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()) for _ in range(2))
        model, calls = shard(built(lambda: nn.Sequential(*blocks)), recompute=recompute), []
        model[0][0].register_forward_hook(lambda *_: calls.append(1))
        torch_xla.sync()
        torch_xla.manual_seed(1)
        model(torch.randn(8, 8)).square().sum().backward()
        torch_xla.sync()
        assert len(calls) == 1 + recompute
        return [each.grad.cpu() for each in model.parameters()], on_cpu(model)

    assert_same(gradients(True), gradients(False), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seeds", [False, True])
def test_recompute_uses_the_forwards_dropout_masks_in_every_step(seeds):
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(2))
    model, masks, drawn = shard(nn.Sequential(*blocks), recompute=True), [], set()
    calls = []
    model[0][0].register_forward_hook(lambda *_: calls.append(1))
    if seeds:
        torch_xla.manual_seed(1)
    for step in range(4):
        # Each block's bias gets a gradient from just the elements that its mask lets through.
        for _ in range(2):
            outputs = [block(torch.ones(8, 8)) for block in model]
            masks += [(each != 0).float() for each in outputs]
            if step == 2:
                torch_xla.sync()
            sum(outputs).sum().backward()
        torch_xla.sync()
        for index, block in enumerate(model):
            own = [each.cpu() for each in masks[index::2]]
            assert_same(block[0].bias.grad.cpu(), 2 * sum(own).sum(0), f"step {step}")
            drawn.update(tuple(each.flatten().tolist()) for each in own)
        model.zero_grad()
        masks.clear()
    assert len(drawn) == len(calls) == 16


def test_a_bf16_weight_gets_an_fp32_master_when_it_first_trains():
    model = shard(built(Mlp).bfloat16(), precision="bf16")
    model.head.requires_grad_(False)
    optimizer = torch.optim.Adagrad(model.parameters(), 1e-5)
    before = on_cpu(model)
    train(model, optimizer, range(2))
    for name, each in model.named_parameters():
        dtype = torch.float32 if each.requires_grad else torch.bfloat16
        assert each.dtype == optimizer.state[each]["sum"].dtype == dtype
        assert share(each) < 0.3
        if "down" in name:
            assert (each.cpu() != before[name]).float().mean() > 0.9
    fresh = shard(built(Mlp).bfloat16(), precision="bf16")
    fresh.load_state_dict(on_cpu(model))
    assert_same(on_cpu(fresh), on_cpu(model), rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_float_arguments_arrive_as_given(recompute):
    class Timed(Block):
        def forward(self, x, year):
            seen.append(year)
            return super().forward(x) + functional.linear(year.sin(), self.up.weight[:8, :1])

    class Model(Mlp):
        def forward(self, x, year):
            for block in self.blocks:
                x = block(x, year)
            return (self.head(x) * 0 - year).abs().mean()

    model, seen = Model(), []
    model.blocks = nn.ModuleList([Timed(), Timed()])
    shard(model, precision="bf16", recompute=recompute)
    loss = model(torch.randn(8, 8), torch.full((8, 1), 2019.0))
    loss.backward()
    torch_xla.sync()
    assert {round(loss.item()), *(each.cpu()[0].item() for each in seen)} == {2019}


class Routed(Block):
    """It hands out one loss on the side, and its result in a dataclass."""

    Result = dataclasses.make_dataclass("Result", ["value"])

    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return self.Result(super().forward(x))


def test_recompute_loses_no_gradient_and_keeps_autocast():
    def gradients(model, device):
        x = torch.ones(8, 8, device=device)
        loss = sum(each(x).value.mean() + each.penalty for each in model)
        loss.backward()
        torch_xla.sync()
        return [each.grad.cpu() for each in model.parameters()]

    plain = built(lambda: nn.ModuleList([Routed(), Routed()]))
    model, seen = shard(copy.deepcopy(plain), recompute=True), []
    assert_same(gradients(model, "xla"), gradients(plain, "cpu"))
    model[0].down.register_forward_pre_hook(
        lambda *_: seen.append(torch.is_autocast_enabled("xla"))
    )
    with torch.autocast("xla", torch.bfloat16):
        loss = model[0](torch.ones(8, 8)).value.sum()
    loss.backward()
    assert seen == [True, True]
    assert "opt-barrier" in torch_xla._XLAC._get_xla_tensors_hlo([model[0].up.weight.grad])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_wrapper_callable_chooses_the_dtype_of_both_runs(device):
    with torch.device(device):
        model, seen = Mlp(), []
    model.blocks[0].up.register_forward_hook(lambda *given: seen.append(given[-1]))
    Wrapper(
        model,
        auto_wrap_policy=lambda module: isinstance(module, Block),
        auto_wrapper_callable=lambda m, **k: Wrapper(
            checkpoint_module(m), compute_dtype=torch.bfloat16, **k
        ),
    )
    model(torch.ones(8, 8, requires_grad=True), torch.arange(8) % 7)["loss"].backward()
    programs = [torch_xla._XLAC._get_xla_tensors_hlo([each]) for each in seen]
    assert [re.findall(r"(\w+)\[8,12\]\S* dot\(", each)[-1] for each in programs] == ["bf16"] * 2


def test_a_policy_keeps_inner_wrappers_which_load_as_their_modules():
    class Counting(Block):
        def get_extra_state(self):
            return 3

        def set_extra_state(self, state):
            self.count = state

    model, visited = nn.Sequential(Wrapper(Counting(), mesh_of("dcn fsdp")), Block()), []
    Wrapper(model, auto_wrap_policy=lambda module: isinstance(module, nn.Linear))
    assert [share(each.up.weight) for each in model] == [0.5, 0.25]
    model.load_state_dict(model.state_dict())
    model.apply(visited.append)
    assert model[0].count == 3 and model[0].module in visited


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_wrapper(checkpoints):
    outputs = []

    def make(model):
        return Wrapper(
            model,
            spmd.Mesh(list(range(4)), (2, 2), ("slices", "fsdp")),
            auto_wrap_policy=functools.partial(
                wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}
            ),
            auto_wrapper_callable=(lambda m, **k: Wrapper(checkpoint_module(m), **k))
            if checkpoints
            else None,
            extra_data_axis="slices",
        )

    model, _ = check("mlp", make, devices=2)
    model.blocks[1].register_forward_hook(lambda *given: outputs.append(spec(given[-1])))
    model(**batch_for(model, 0))
    assert outputs[0].startswith("{devices=[4,1]")
    assert model.width() == 8 and isinstance(model.module, Mlp) and not model.eval().module.training
    assert [name for name, _ in model.named_parameters()] == list(Mlp().state_dict())


def test_inner_modules_first():
    model = built(Mlp)
    model.blocks[0] = Wrapper(model.blocks[0], mesh_of("dcn fsdp"), compute_dtype=torch.bfloat16)
    seen = []
    for block in model.blocks:
        block.up.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
    outer = Wrapper(model)
    model.blocks[0].register_forward_hook(lambda *given: given[-1].float())
    outer(**batch_for(model, 0))
    assert seen == [torch.bfloat16, torch.float32]
    assert [share(each.up.weight) for each in model.blocks] == [0.5, 0.25]
    with pytest.raises(RuntimeError, match="Shard inner modules first"):
        Wrapper(model.blocks[1])
    for each in (outer, model):
        with pytest.raises(RuntimeError, match="sharded already"):
            shard(each)


def test_models_from_anywhere():
    with torch.device("meta"):
        empty = Mlp()
    early = adamw(empty)
    shard(empty, init=lambda module: [each.fill_(0.1) for each in module.parameters(False)])
    assert all((each == 0.1).all() for each in on_cpu(empty).values())
    used = built(Mlp).to("xla")
    used.head(torch.ones(1, 8, device="xla")).sum().item()
    torch_xla.sync()
    shard(used, ignore=used.blocks[0])
    assert share(used.head.weight) == 0.25 and "devices" not in spec(used.blocks[0].up.weight)
    empty.head = nn.Linear(8, 7)
    train(empty, early, [0])
    assert_sharded(empty, early, 4)
    assert not (empty.blocks[0].up.weight.cpu() == 0.1).any()
    twin = copy.deepcopy(empty)
    train(twin, optimizer := adamw(twin), [0])
    assert_sharded(twin, optimizer, 4)


def test_ignored_weights_go_to_the_device_whole():
    plain, model = built(Mlp), built(Mlp)
    model.head.register_buffer("table", torch.ones(4))
    shard(model, ignore=model.head, precision=sw.Precision(buffer_dtype=torch.bfloat16))
    assert_same(train(model, adamw(model), [0]), train(plain, adamw(plain), [0]))
    assert "devices" not in spec(model.head.weight)
    assert model.head.table.is_xla and model.head.table.dtype == torch.float32


def test_use_without_the_forward_and_a_later_conversion():
    model = shard(Mlp())
    model.head(torch.ones(8, 8, device="xla")).sum().backward()
    assert share(model.head.weight.grad) == 0.25
    model.bfloat16()
    assert model.blocks[0](torch.ones(8, 8).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_in_bf16(affine):
    layers = (nn.Linear(8, 8), nn.BatchNorm1d(8, affine=affine), nn.Linear(8, 8))
    plain, x = nn.Sequential(*layers), torch.randn(16, 8)
    model = shard(copy.deepcopy(plain), precision="bf16")
    output = model(x)
    output.sum().backward()
    torch_xla.sync()
    assert_same(output.cpu().float(), plain(x), rtol=0.05, atol=0.05)
    assert model[1].running_mean.dtype == torch.float32


def test_ties_that_moving_has_lost():
    with pytest.raises(ValueError, match=r"tie_weights\(\)"):
        shard(BUILD["llama"]().to("xla"))


class Opaque:
    def __init__(self, value):
        self.value = value


def test_outputs():
    def model(pack, **options):
        linear = nn.Linear(8, 8)
        linear.forward = lambda x: pack(nn.Linear.forward(linear, x))
        return shard(linear, **options)

    x, fields = torch.ones(8, 8), dataclasses.make_dataclass("Fields", ["value"])
    assert "devices=[4,1]" in spec(model(lambda y: (None, [y]))(x)[1][0])
    assert "devices=[4,1]" in spec(model(fields)(x).value)
    with pytest.raises(RuntimeError, match=r"returns a Opaque.*shard_output"):
        model(Opaque)(x)
    own = lambda output, mesh: spmd.mark_sharding(output.value, mesh, (None, "fsdp"))  # noqa: E731
    assert "devices=[1,4]" in spec(model(Opaque, shard_output=own)(x).value)


def test_saving_and_resuming_on_either_engine(tmp_path):
    plain = BUILD["llama"]()
    expected = train(plain, adamw(plain), range(3))
    first = Wrapper(BUILD["llama"]())
    train(first, optimizer := adamw(first), [0])
    sw.save(tmp_path / "xla", first, optimizer)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    run([*launcher, "--local-addr=127.0.0.1", "-m", "tests.xla.main_engine", tmp_path], ROOT)
    assert json.loads((tmp_path / "loss").read_text()) == pytest.approx(expected[2], rel=1e-4)
    last = shard(BUILD["llama"]())
    sw.load(tmp_path / "main", last, optimizer := adamw(last))
    assert_sharded(last, optimizer, 4)
    assert_same(train(last, optimizer, [2]), expected[4:])
    sw.export(tmp_path / "ours", last)
    plain.save_pretrained(tmp_path / "theirs")
    ours, theirs = contents(tmp_path / "ours"), contents(tmp_path / "theirs")
    assert_same(ours.pop("model.safetensors"), theirs.pop("model.safetensors"))
    assert ours == theirs


def test_bad_input(monkeypatch):
    no_axis = spmd.Mesh(list(range(4)), (4,), ("data",))
    cases = [
        ({"mesh": no_axis}, 'needs an axis named "fsdp"'),
        ({"offload": True}, "offload has no meaning on XLA"),
        ({"fused_loss": True}, "fused_loss has no meaning on XLA"),
        ({"expert_parallel": 2}, "expert_parallel has no meaning on XLA"),
        ({"recompute": "offload"}, '"offload" is not supported on XLA'),
        ({"precision": sw.Precision(reduce_dtype=torch.float32)}, "reduce_dtype has no meaning"),
        ({"precision": sw.Precision(gather_dtype=torch.int8)}, "gather_dtype has no meaning"),
        ({"units": "Blok"}, "no module of class"),
        ({"init": print}, "meta device"),
    ]
    model = Mlp()
    for options, text in cases:
        with pytest.raises(ValueError, match=text):
            shard(model, **options)
    with pytest.raises(ValueError, match="extra_data_axis='dcn' is not"):
        Wrapper(model, extra_data_axis="dcn")
    with pytest.raises(ValueError, match="auto_wrapper_callable is not a function"):
        Wrapper(model, auto_wrap_policy=bool, auto_wrapper_callable=True)
    with pytest.raises(RuntimeError, match=r"cannot be pickled.*shardwise\.save"):
        pickle.dumps(shard(Mlp()))
    assert model.head.weight.is_cpu
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "SPMD" not in k})
    with pytest.raises(RuntimeError, match=r"use_spmd\(\)"):
        shard(model)


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "xla.py"))
    losses = [float(each) for each in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2 and (tmp_path / "runs/xla/.metadata").exists()
