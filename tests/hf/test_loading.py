"""Transformers' own `from_pretrained`, with RAM-efficient loading."""

import copy
import shutil

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise._files import unread
from shardwise._files.folder import Folder
from shardwise._files.stored import InMemoryTensor
from shardwise.hf import Accelerator
from tests.harness.jobs import FSDP, launched, shared_tiny
from tests.harness.oracle import assert_same, rank, ranks
from tests.harness.published import FAMILIES, assert_as_transformers, batch, tiny
from tests.harness.runs import ONE_TRANSPORT, assert_equal, first_rank_only, state


def read_already(model):
    return [name for name, each in model.named_parameters() if unread.stored_of(each) is None]


@pytest.mark.ranks(2, 3, **ONE_TRANSPORT)
@pytest.mark.parametrize("family", ["llama", "mixtral", "t5", "bert"])
def test_each_rank_reads_only_its_part(family, tmp_path):
    folder = shared_tiny(tmp_path, family, torch.bfloat16)
    kind = getattr(transformers, FAMILIES[family][0])
    launched()
    expected = kind.from_pretrained(folder, dtype=torch.float32)
    launched(**FSDP)
    accelerator, model = Accelerator(), kind.from_pretrained(folder, dtype=torch.float32)
    assert read_already(model) == []
    counts, stock = [], Folder.read_into
    Folder.read_into = lambda *args: (counts.append(args[-1].nbytes), stock(*args))[1]
    try:
        accelerator.prepare(model)
    finally:
        Folder.read_into = stock
    assert 0 < sum(counts) < (folder / "model.safetensors").stat().st_size * (1 / ranks() + 0.25)
    assert_as_transformers(model, expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_scripts_do_before_prepare(tmp_path):
    folder = shared_tiny(tmp_path / "base", dtype=torch.bfloat16)

    def script():
        model = transformers.LlamaForSequenceClassification.from_pretrained(folder)
        model.resize_token_embeddings(60, mean_resizing=False)
        model.model.norm.weight.data.add_(1)
        for each in model.model.layers[0].parameters():
            each.data = each.data.half()
        model.state_dict()["model.layers.1.input_layernorm.weight"].zero_()
        config = peft.LoraConfig(task_type="SEQ_CLS")
        return copy.deepcopy(peft.get_peft_model(model.float().to("cpu"), config))

    launched()
    expected = script()
    launched(**FSDP)
    model = script()
    touched = [name for name in read_already(model) if "lora" not in name and "score" not in name]
    assert len(touched) == 3, touched
    with first_rank_only() as is_first:
        if is_first:
            shutil.rmtree(folder)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer = Accelerator().prepare(model, optimizer)
    assert_equal(state(model), state(expected))
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_model_that_is_never_prepared_is_right_on_every_rank(tmp_path):
    folder, inputs = shared_tiny(tmp_path), batch("llama")
    models = []
    for variables in ({}, FSDP):
        launched(**variables)
        models.append(AutoModelForCausalLM.from_pretrained(folder))
        optimizer = torch.optim.AdamW(models[-1].parameters())
        models[-1](**inputs).loss.backward()
        optimizer.step()
    assert {type(each) for each in models[1].parameters()} == {nn.Parameter}
    assert_equal(*(dict(each.named_buffers()) for each in models))
    assert_equal(*map(state, models))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_ddp_gets_the_values_and_a_warning(tmp_path):
    folder = shared_tiny(tmp_path)
    launched(**FSDP)
    with pytest.warns(UserWarning, match="is not sharded, but wrapped in DDP"):
        model = nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(folder))
    assert_equal(state(model.module), state(tiny("llama")))


@pytest.mark.ranks(2, **ONE_TRANSPORT)
@pytest.mark.parametrize("case", ["edits of the first", "edits of another", "other files"])
def test_the_first_rank_wins(case, tmp_path):
    folders = [shared_tiny(tmp_path / "a"), shared_tiny(tmp_path / "b", initializer_range=0.5)]
    launched()
    expected = AutoModelForCausalLM.from_pretrained(folders[0])
    launched(**FSDP)
    model = AutoModelForCausalLM.from_pretrained(folders[rank() if case == "other files" else 0])
    if case == "edits of the first":
        nn.init.ones_(expected.lm_head.weight)
    if "edits" in case and rank() == (case == "edits of another"):
        nn.init.ones_(model.lm_head.weight)
    assert_equal(state(sw.shard(model)), state(expected))


@pytest.mark.parametrize(
    "use",
    [
        lambda p: p.detach().numpy().sum(),
        lambda p: torch.stack([p, p]).sum(),
        lambda p: torch.ones(2, 3).copy_(p.data.to(torch.bfloat16).float()),
        lambda p: torch.autograd.grad((p.double() ** 2).sum(), p)[0],
        lambda p: (p.detach().mul_(2), p + 0)[1],
        lambda p: (kept := p.detach().clone(), p.data.zero_(), kept + 0)[2],
        lambda p: (alias := p.data, setattr(p, "data", torch.zeros(4)), alias + p.sum())[2],
        lambda p: type(p)(torch.ones(2), requires_grad=False),
        lambda p: nn.Parameter(p.data, requires_grad=False).T.contiguous(),
        lambda p: torch.tensor([p.is_contiguous(), *p.stride(), p.untyped_storage().nbytes()]),
        lambda p: p.to(torch.ones(1, dtype=torch.float64)),
        lambda p: p.detach().to(torch.int32),
    ],
)
def test_an_unread_weight_behaves_as_a_plain_one(use):
    values = torch.randn(2, 3) * 4
    lazy = unread.parameter(InMemoryTensor(values.clone()), requires_grad=True)
    assert_same(use(lazy), use(nn.Parameter(values)), rtol=0, atol=0)
    assert isinstance(lazy, nn.Parameter)
