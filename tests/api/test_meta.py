"""Models that are built on the meta device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.harness.models import Net, language_step, llama
from tests.harness.oracle import assert_same, full, rank, ranks

pytestmark = pytest.mark.ranks(2, 3, transports=("p2p",))


def on_meta(build):
    with torch.device("meta"):
        return build()


def test_values_do_not_depend_on_the_mesh():
    alone = dist.new_subgroups(1)[0]
    torch.manual_seed(3)
    expected = sw.shard(on_meta(Net), mesh=alone).state_dict()
    torch.manual_seed(3 if rank() == 0 else 99)
    model = sw.shard(on_meta(Net))
    assert_same(model.state_dict(), full(expected), rtol=0, atol=0)
    first, second = (full(block.up.weight) for block in model.blocks[:2])
    assert not torch.equal(first, second)
    assert 0 < first.abs().max() <= 6**-0.5


def test_hugging_face_initialiser_ties_and_rotary_buffers():
    def build():
        return llama(tie_word_embeddings=True, initializer_range=0.5)

    model = sw.shard(on_meta(build))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(dict(model.named_buffers()), dict(build().named_buffers()))
    assert 0.4 < full(model.lm_head.weight).std() < 0.6
    assert_same(model.model.norm.weight, torch.ones(16))
    assert language_step(model, 0, 0).isfinite()


def test_init_sees_one_unit_at_a_time():
    model, most = on_meta(Net), []

    def init(module):
        most.append(sum(not each.is_meta for each in model.parameters()))
        for parameter in module.parameters(recurse=False):
            parameter.fill_(ranks())

    sw.shard(model, init=init)
    assert max(most) == 6
    assert all((full(each) == ranks()).all() for each in model.parameters())


def test_real_weights_of_a_partly_meta_model_are_kept():
    model = on_meta(Net)
    model.head = nn.Linear(6, 5)
    nn.init.ones_(model.head.weight)
    assert_same(sw.shard(model).head.weight, torch.ones(5, 6))


@pytest.mark.parametrize("kind", ["parameter", "buffer", "integer buffer"])
def test_a_meta_tensor_that_nothing_initialises(kind):
    model = on_meta(Net)
    value = torch.empty(3, device="meta", dtype=torch.int64 if "integer" in kind else None)
    if kind == "parameter":
        model.blocks[2].gain = nn.Parameter(value)
    else:
        model.blocks[2].register_buffer("gain", value)
    before = model.state_dict(keep_vars=True)
    with pytest.raises(ValueError, match=r"blocks\.2\.gain .* nothing initialises.*reset_param"):
        sw.shard(model)
    assert all(each is before[name] for name, each in model.state_dict(keep_vars=True).items())
