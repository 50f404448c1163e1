"""What the meta device loses must be an error, and never another model."""

import copy
import types

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.fsdp import fully_shard
from tests.api.test_meta import on_meta
from tests.harness.devices import DEVICE
from tests.harness.models import Block, Net, llama
from tests.harness.oracle import assert_same, built, full, rank

pytestmark = pytest.mark.ranks(2, transports=("p2p",))
CURE = r"deferred_init\(\)"


def batch():
    return torch.linspace(-1, 1, 12).view(2, 6)


class WithAttribute(Net):
    def __init__(self, store, fetch):
        super().__init__(2)
        self.kept, self.fetch, self.unused = store(torch.eye(6)), fetch, torch.ones(3)

    def forward(self, x):
        return super().forward(x @ (2 * self.fetch(self.kept)).t())


PLACES = {
    "kept": (lambda x: x, lambda x: x),
    r"kept\[0\]\['a'\]": (lambda x: [{"a": x}], lambda x: x[0]["a"]),
    r"kept\.table": (lambda x: types.SimpleNamespace(table=x), lambda x: x.table),
    r"kept\[1\]": (lambda x: (0, nn.Parameter(x)), lambda x: x[1]),
}


@pytest.mark.parametrize("name", PLACES)
def test_a_plain_attribute_on_meta(name):
    store, fetch = PLACES[name]
    model = sw.shard(on_meta(lambda: WithAttribute(store, fetch)))
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=f"{name} is still on the meta device.*{CURE}"):
            each(batch())
    model.kept = store(torch.eye(6))
    assert model(batch()).isfinite().all()


def test_a_plain_attribute_after_to_empty():
    model = on_meta(lambda: WithAttribute(*PLACES["kept"]))
    for each in (*model.blocks, model):
        fully_shard(each)
    model.to_empty(device=DEVICE)
    with pytest.raises(RuntimeError, match="kept is still on the meta device"):
        model(batch())


def test_an_ignored_module_on_meta():
    model = on_meta(Net)
    sw.shard(model, ignore=[model.head])
    with pytest.raises(RuntimeError, match=r"head\.weight is still on the meta device"):
        model(batch())
    model.head.to_empty(device=DEVICE).reset_parameters()
    assert model(batch()).isfinite().all()


class ZeroHead(Net):
    def __init__(self):
        super().__init__(2)
        nn.init.zeros_(self.head.weight)


class ScaledProjections(Net):
    def __init__(self):
        super().__init__(2)
        self.apply(self._init_weights)
        nn.init.normal_(self.blocks[1].down.weight, std=0.001)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)


class ThroughData(Net):
    def __init__(self):
        super().__init__(2)
        self.head.weight.data.zero_()


class InAHelper(Net):
    def __init__(self):
        super().__init__(2)
        self.start()

    def start(self):
        nn.init.orthogonal_(self.head.weight)


class Replaced(Net):
    def __init__(self):
        super().__init__(2)
        self.head.weight = nn.Parameter(torch.ones(5, 6) * 0.1)


class Legacy(Net):
    def __init__(self):
        super().__init__(2)
        self.mix = nn.Parameter(torch.Tensor(6, 6))


SIGNS = [(each, "head.weight") for each in (ZeroHead, ThroughData, InAHelper, Replaced)]
SIGNS += [(ScaledProjections, "blocks.1.down.weight"), (Legacy, "mix")]


@pytest.mark.parametrize(("build", "name"), SIGNS)
def test_a_constructor_that_does_more_than_the_defaults(build, name):
    plain = built(build)
    model = sw.shard(on_meta(build))
    state = plain.state_dict()
    if build is Legacy:
        state[name].zero_()  # Uninitialised memory differs between ranks.
    model.load_state_dict({k: v for k, v in state.items() if k != name}, strict=False)
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=f"^{name} .*{CURE}"):
            each(batch())
    model.load_state_dict({name: state[name]}, strict=False)
    for each in (copy.deepcopy(model), model):
        assert_same(each(batch()), plain(batch()))


def with_init(model, _):
    nn.init.zeros_(model.head.weight)


def through_data(model, _):
    model.head.weight.data.zero_()


def in_gathered(model, _):
    with sw.gathered(model, writeback=True):
        nn.init.zeros_(model.head.weight)


def from_a_file(model, folder):
    sw.save(folder / "saved", sw.shard(built(ZeroHead)))
    sw.load(folder / "saved", model)


@pytest.mark.parametrize("cure", [with_init, through_data, in_gathered, from_a_file])
def test_setting_the_weight_after_sharding(cure, tmp_path):
    model = sw.shard(on_meta(ZeroHead))
    cure(model, tmp_path)
    assert_same(model(batch()), full(model.head.bias).expand(2, 5))


def test_what_does_not_count_as_setting_it():
    model = sw.shard(on_meta(ZeroHead)).to(DEVICE).double()
    with sw.gathered(model.stem, writeback=True):
        nn.init.zeros_(model.stem.weight)
    with pytest.raises(RuntimeError, match=CURE):
        model.head(batch())
    with pytest.raises(RuntimeError, match="Only some ranks change the weights"):
        sw.full_state_dict(model) if rank() else nn.init.zeros_(model.head.weight)
    with pytest.raises(RuntimeError, match=CURE):
        model(batch().double())
    nn.init.zeros_(model.head.weight)
    assert model(batch().double()).isfinite().all()


@pytest.mark.parametrize("build", [ZeroHead, Legacy])
def test_init_is_trusted(build):
    def init(module):
        for parameter in module.parameters(recurse=False):
            parameter.fill_(0.5)

    model = sw.shard(on_meta(build), init=init)
    assert model(batch()).isfinite().all()
    assert all((full(each) == 0.5).all() for each in model.parameters())


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Transformer(6, 2, 1, 1, 8, batch_first=True)
        self.rnn, self.norm = nn.LSTM(6, 6), nn.BatchNorm1d(6)
        self.blocks = nn.Sequential(*map(copy.deepcopy, [Block()] * 2))
        self.table, self.head = nn.Embedding(5, 6, padding_idx=0), nn.Linear(6, 5)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.blocks(self.norm(self.rnn(self.model(x, x))[0])))


def test_ordinary_layers_are_not_refused():
    assert sw.shard(on_meta(Ordinary))(batch()).isfinite().all()


def test_transformers_with_legacy_tensors_and_with_a_users_head():
    from transformers import XLNetConfig, XLNetModel

    tokens = torch.ones(1, 3, dtype=torch.int64)
    config = XLNetConfig(vocab_size=9, d_model=32, n_layer=1, n_head=2, d_inner=8)
    model = sw.shard(on_meta(lambda: XLNetModel(config)))
    assert 0.015 < full(model.layer[0].rel_attn.q).std() < 0.025
    assert model(tokens)[0].isfinite().all()

    model = on_meta(llama)
    nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(RuntimeError, match=rf"^lm_head\.weight .*{CURE}"):
        sw.shard(model)(tokens)


def test_a_plain_attribute_after_from_pretrained(tmp_path):
    from transformers import LlamaForCausalLM

    class Mixing(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.mix = torch.eye(53)

        def forward(self, tokens):
            return super().forward(tokens).logits @ self.mix

    sw.export(tmp_path / "model", sw.shard(llama()))
    model = sw.from_pretrained(tmp_path / "model", Mixing)
    with pytest.raises(RuntimeError, match="mix is still on the meta device"):
        model(torch.ones(1, 3, dtype=torch.int64))


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(6, 6), nn.Linear(6, 6, bias=False))
        self[1].weight = self[0].weight
        nn.init.normal_(self[0].weight, std=0.001)


class Copied(nn.TransformerEncoder):
    def __init__(self):
        layer = nn.TransformerEncoderLayer(6, 2, 8)
        nn.init.zeros_(layer.linear2.weight)
        super().__init__(layer, 2, enable_nested_tensor=False)


def replaced_afterwards():
    norm = nn.LayerNorm(6)
    norm.weight = nn.Parameter(torch.full((6,), 2.0))
    return norm


def fixed_table():
    return nn.Embedding.from_pretrained(torch.ones(3, 6))


@pytest.mark.ranks(2, transports=("p2p",))
@pytest.mark.parametrize("name", ["Tied", "Copied", "replaced_afterwards", "fixed_table"])
def test_weaker_signs_keep_the_model_out_of_files_too(name, tmp_path):
    with torch.device("meta"):
        model = globals()[name]()
    sw.shard(model)
    for write in (sw.save, sw.export):
        with pytest.raises(RuntimeError, match="may lack the values"):
            write(tmp_path, model)
