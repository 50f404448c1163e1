"""`deferred_init`, against the same constructor in one process."""

import copy
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise._deferred import generators, replay
from shardwise._deferred.tensor import DeferredTensor, view_of
from shardwise.fsdp import fully_shard
from tests.harness.devices import DEVICE
from tests.harness.models import Block, Net, language_step, llama, net_with
from tests.harness.oracle import assert_same, built, check, full, mesh, rank

on_ranks = pytest.mark.ranks(2, transports=("p2p",))
EXACT = {"rtol": 0, "atol": 0}


def deferred(build):
    with sw.deferred_init():
        return build()


def scaled_projections(self):
    self.apply(lambda m: nn.init.normal_(m.weight, std=0.02) if isinstance(m, nn.Linear) else None)
    for block in self.blocks:
        nn.init.normal_(block.down.weight, std=0.005)
    nn.init.zeros_(self.head.weight)


def initialisers(self):
    nn.init.trunc_normal_(self.stem.weight, std=1.0, a=-1, b=1)
    nn.init.orthogonal_(self.head.weight)
    nn.init.orthogonal_(self.blocks[0].up.weight)
    nn.init.sparse_(self.blocks[0].down.weight, 0.5)
    nn.init.eye_(self.blocks[1].up.weight)
    self.conv = nn.Conv1d(2, 2, 3)
    nn.init.dirac_(self.conv.weight)


def data_and_views(self):
    self.stem.weight.data.mul_(3)
    self.stem.bias.data = torch.randn(6)
    self.head.weight.data[1:3].t()[2].normal_()
    before = self.head.bias.detach().clone()
    self.head.bias.data[before > 0] = 7.0
    self.before = nn.Parameter(before.unsqueeze_(0))
    self.wide = nn.Parameter(torch.randn(5, 40).t())
    self.out = nn.Parameter(torch.add(before, 1, out=torch.empty(1, 5)))


def ties_and_copies(self):
    self.blocks[1].up.weight = self.blocks[0].up.weight
    self.blocks[1].up.weight.data.add_(1)
    self.blocks[0].register_buffer("noise", torch.rand(4))
    self.blocks.append(copy.deepcopy(self.blocks[0]))
    self.blocks[0].down.weight.data.zero_()
    self.blocks[0].noise.add_(1)


def buffers(self):
    angles = torch.outer(torch.arange(5), 1 / 100 ** (torch.arange(0, 8, 2) / 8))
    self.register_buffer("rotary", torch.polar(torch.ones_like(angles), angles).conj())
    self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril().view(1, 4, 4))
    self.register_buffer("order", torch.randperm(9), persistent=False)
    self.register_buffer(
        "given", torch.tensor([[1.0, 2.0]]) * torch.from_numpy(np.ones(2)).to(DEVICE)
    )


def reads(self):
    rates = [each.item() for each in torch.linspace(0, 1, 3)] + torch.rand(2).tolist()
    self.rates = nn.Parameter(torch.tensor([*rates, torch.rand(())]))
    self.stem.weight.data /= self.stem.weight.norm().item()
    self.register_buffer("positive", (self.head.bias > self.head.bias.median()).nonzero())
    self.register_buffer("from_numpy", torch.tensor(torch.rand(3).cpu().numpy() * 2))


def seeds(self):
    for name in ("first", "second"):
        torch.manual_seed(5)
        setattr(self, name, nn.Linear(3, 20))
    with torch.random.fork_rng([]):
        torch.manual_seed(torch.initial_seed() + 1)
        self.forked = nn.Linear(3, 3)
    own = torch.Generator().manual_seed(1)
    self.own = nn.Parameter(torch.randn(3, generator=own) + torch.rand(3, generator=own))
    self.last = nn.Linear(3, 3)


def dtypes(self):
    self.blocks.to(torch.bfloat16)
    nn.init.normal_(self.blocks[0].up.weight)
    torch.set_default_dtype(torch.float64)
    self.wide = nn.Linear(3, 7)
    torch.set_default_dtype(torch.float32)


def legacy(self):
    self.square = nn.Parameter(torch.Tensor(4, 4))
    self.values = nn.Parameter(torch.FloatTensor([1, 2]) + torch.FloatTensor(2).uniform_())
    nn.init.xavier_uniform_(self.square)
    self.skipped = nn.utils.skip_init(nn.Linear, 3, 3, bias=False)
    nn.init.normal_(self.skipped.weight)


def layers(self):
    self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    self.rnn, self.table = nn.LSTM(3, 4), nn.Embedding(5, 3, padding_idx=1)
    self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))


def trial_forward(self):
    self.features = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Dropout(), nn.Flatten())
    self.after = nn.Linear(self.features(torch.randn(2, 1, 8)).shape[1], 2)


def files(self):
    file = io.BytesIO()
    torch.save(torch.from_numpy(np.arange(6, dtype="float32")), file)
    file.seek(0)
    loaded = torch.load(file)
    self.stem.bias.data.copy_(loaded)
    self.blocks[0].down.bias.data = loaded
    self.noise = nn.Parameter(loaded.normal_())


SETUPS = [scaled_projections, initialisers, data_and_views, ties_and_copies, buffers, reads]
SETUPS += [seeds, dtypes, legacy, layers, trial_forward, files]


def tensors_of(model):
    return {k: v.detach() for k, v in (*model.named_parameters(), *model.named_buffers())}


def with_setup(setup):
    return net_with(Net.forward, setup, depth=2)


@pytest.mark.parametrize("setup", SETUPS)
def test_replay_is_exact(setup):
    expected = tensors_of(built(with_setup(setup)))
    state = torch.get_rng_state()
    model = built(lambda: deferred(with_setup(setup)))
    assert isinstance(model.stem.weight, DeferredTensor)
    for name, tensor in reversed(tensors_of(model).items()):
        if isinstance(tensor, DeferredTensor):
            tensor = replay.value_of(view_of(tensor), replay.CPU)
        assert_same(tensor, expected[name], name, **EXACT)
    generators.catch_up_all()
    assert torch.equal(torch.get_rng_state(), state)


def tied_llama():
    return llama(tie_word_embeddings=True)


def everything():
    def setup(self):
        for each in (scaled_projections, initialisers, ties_and_copies, buffers, reads, legacy):
            each(self)

    return with_setup(setup)()


@on_ranks
@pytest.mark.parametrize("build", [everything, tied_llama])
def test_the_first_ranks_values_on_any_mesh(build):
    torch.manual_seed(rank())
    build()
    state = torch.get_rng_state()
    torch.manual_seed(rank())
    model = sw.shard(deferred(build))
    if DEVICE == "cpu":
        assert torch.equal(torch.get_rng_state(), state)
        expected = built(build)
    else:
        expected = sw.shard(built(lambda: deferred(build)), mesh=dist.new_subgroups(1)[0])
    assert_same(tensors_of(model), full(tensors_of(expected)), **EXACT)
    if build is everything:  # What the constructor has read is what the model gets.
        assert_same(full(model.stem.weight).norm(), torch.tensor(1.0, device="cpu"))


def with_attributes(self):
    self.mix = torch.linspace(-1, 1, 36).view(6, 6)
    self.more = {"scales": [(torch.full((6,), 0.5),)], "weights": [self.stem.weight]}
    self.register_buffer("shift", torch.arange(6.0))
    self.shifts = [self.shift]


def using_attributes(self, x):
    x = x @ self.mix.to(x.device) * self.more["scales"][0][0].to(x.device)
    return Net.forward(self, x @ self.more["weights"][0] + self.shifts[0].to(x.device))


@on_ranks
@pytest.mark.parametrize("route", ["shard", "fully_shard", "parts"])
def test_training_with_plain_attributes(route):
    build = net_with(using_attributes, with_attributes, depth=2)
    count = iter(range(dist.get_world_size(), -1, -1))

    def last_one_deferred():
        model = build() if next(count) else deferred(build)
        for index, each in enumerate(model.parameters() if DEVICE != "cpu" else ()):
            each.data.copy_(torch.arange(each.numel()).add(index).sin().view_as(each))
        return model

    def shard(model):
        one = fully_shard if route == "fully_shard" else sw.shard
        for each in (*(model.blocks if route != "shard" else ()), model):
            one(each)

    assert type(check(last_one_deferred, shard=shard, steps=2).mix) is torch.Tensor


@on_ranks
def test_edits_after_the_context_ignored_parts_and_pythons_random():
    model = deferred(
        with_setup(lambda self: self.stem.bias.data.fill_(random.Random(rank()).random()))
    )
    nn.init.constant_(model.head.weight, 2)
    model.head.bias.data = torch.ones(5)
    sw.shard(model.double(), ignore=[model.head])
    assert type(model.head.weight) is nn.Parameter
    assert (model.head.weight == 2).all()
    assert (model.head.bias == 1).all()
    assert_same(model.stem.bias, torch.full((6,), random.Random(0).random()).double())


@on_ranks
def test_built_for_the_device_and_split_along_a_tensor_axis():
    with torch.device(DEVICE):
        model = built(lambda: deferred(tied_llama))
    assert model.device.type == DEVICE
    sw.shard(model, mesh=mesh(1, 1, 2), tensor_plan="auto")
    expected = sw.shard(built(lambda: deferred(tied_llama)))
    assert_same(tensors_of(model), full(tensors_of(expected)), **EXACT)
    assert language_step(model, 0, 0).isfinite()


@on_ranks
def test_a_rank_holds_its_shards_and_a_few_weights():
    storages, most = [], [0]

    def live():
        return {id(s): s for ref in storages if (s := ref()) is not None}.values()

    def tracked(view, memory, device):
        tensor = original(view, memory, device)
        storages.append(weakref.ref(tensor.untyped_storage()))
        most[0] = max(most[0], sum(each.nbytes() for each in live()))
        return tensor

    original = replay._tensor
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_tensor", tracked)
        sw.shard(deferred(lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))))
    assert most[0] <= 3 * 64 * 64 * 4  # Gloo's thread may still hold the last one that it sent.


@on_ranks
def test_an_empty_parameter_must_be_set():
    def setup(self):
        self.head.weight = nn.Parameter(torch.empty(5, 6))

    model = sw.shard(deferred(with_setup(setup)))
    with pytest.raises(RuntimeError, match=r"head\.weight was made as an empty tensor"):
        model(torch.ones(1, 6))
    nn.init.ones_(model.head.weight)
    assert model(torch.ones(1, 6)).isfinite().all()


@on_ranks
def test_sharding_inside_the_context_is_refused():
    sw.shard(Block())
    with pytest.raises(RuntimeError, match=r"after"), sw.deferred_init():
        sw.shard(Block())


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model(torch.ones(2, 6)), "no values yet. Pass its model to shardwise.shard"),
        (lambda model: pickle.dumps(model), "Pickling"),
        (lambda model: model.stem.bias.data.apply_(abs), "apply_"),
        (lambda model: model.stem.bias.data.numpy().fill(0), "read-only"),
        (lambda model: model.stem.bias.data.set_(torch.ones(6)), "set_"),
        (lambda model: setattr(torch.ones(6), "data", model.stem.bias.data), "incompatible"),
    ],
)
def test_what_cannot_be_recorded_is_refused(use, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        use(deferred(Net))


def test_plan_takes_a_deferred_model_of_any_size():
    def build():
        model = net_with(lambda self, x: self.large(self.stem(x)[:, self.order]))()
        model.register_buffer("order", torch.arange(6).flip(0))
        model.large = nn.Linear(6, 2**36)
        return model

    with torch.device("meta"):
        expected = build()
    plans = [sw.plan(e, ranks=8, inputs=torch.ones(2, 6)) for e in (deferred(build), expected)]
    assert plans[0].peak_bytes == pytest.approx(plans[1].peak_bytes, rel=1e-6)
