"""`save` and `load`: a run goes on as if it had never stopped."""

import collections
import datetime
import random
import threading
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor, Shard

import shardwise as sw
from shardwise import fsdp
from shardwise._checkpoint import commit
from shardwise._files import boxes
from tests.harness.devices import DEVICE
from tests.harness.models import Net
from tests.harness.oracle import built, full, rank
from tests.harness.runs import (
    ONE_TRANSPORT,
    Awkward,
    assert_equal,
    first_rank_only,
    first_ranks,
    group_of,
    start,
    state,
    train,
    unsharded,
)


def whole_run(seed, steps, path=None, save_at=None, resume=False, wait=True):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.set_default_device(None)  # A loader shuffles on the host.
    model, optimizer = start(seed)
    random.seed(seed + rank())
    numpy.random.seed(seed + rank())
    data = torch.randn(15, 6, generator=torch.Generator().manual_seed(rank()))
    loader = StatefulDataLoader(data, batch_size=3, shuffle=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6])
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=3)
    extra = {"loader": loader, "schedule": schedule, "scaler": scaler, "step": 0}
    if resume:
        sw.load(path, model, optimizer, extra=extra)
    while extra["step"] < steps:
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch * random.random() + numpy.random.rand()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            extra["step"] += 1
            if extra["step"] == save_at:
                future = sw.save(path, model, optimizer, extra=extra, wait=wait)
            if extra["step"] == steps:
                break
    if not wait:
        future.result()
    return state(model, optimizer), scaler.get_scale(), torch.rand(2), torch.rand(2, device=DEVICE)


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize(("save_at", "wait"), [(2, True), (5, False)])
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_the_run_continues_bit_for_bit(tmp_path, save_at, wait):
    unbroken = whole_run(0, 7)
    assert_equal(whole_run(0, 7, tmp_path, save_at, wait=wait), unbroken, "with a save")
    assert_equal(whole_run(1, 7, tmp_path, resume=True), unbroken, "resumed")


@pytest.mark.ranks(3, exact=True, **ONE_TRANSPORT)
def test_any_number_of_ranks_resumes_any_other(tmp_path):
    pair, single = group_of(0, 1), group_of(2)
    before, boxes.PIECE_BYTES = boxes.PIECE_BYTES, 1000
    try:
        model, optimizer = start()
        train(model, optimizer)
        sw.save(tmp_path / "3", model, optimizer)
        expected = first_ranks(state(model, optimizer))

        model, optimizer = start(1, mesh=pair if rank() < 2 else single)
        sw.load(tmp_path / "3", model, optimizer)
        assert_equal(state(model, optimizer), expected)
        train(model, optimizer)
        sw.save(tmp_path / ("2" if rank() < 2 else "1"), model, optimizer)
        both = [None] * 3
        dist.all_gather_object(both, state(model, optimizer))

        for name, expected in (("2", both[0]), ("1", both[2])):
            model, optimizer = start(2)
            train(model, optimizer, 1)  # State that exists is overwritten.
            sw.load(tmp_path / name, model, optimizer)
            assert_equal(state(model, optimizer), expected)
            draws = [None] * 3
            dist.all_gather_object(draws, torch.rand(()).item())
            assert len(set(draws)) == 3
            train(model, optimizer, 1)
    finally:
        boxes.PIECE_BYTES = before


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_a_plain_model_and_a_sharded_one_open_each_others(tmp_path):
    for first, second in ((sw.shard, unsharded), (unsharded, sw.shard)):
        model, optimizer = start(shard=first)
        torch.manual_seed(5)
        train(model, optimizer)
        sw.save(tmp_path, model, optimizer)
        other, its_optimizer = start(1, shard=second)
        sw.load(tmp_path, other, its_optimizer)
        assert_equal(state(other, its_optimizer), state(model, optimizer))
        for pair in ((model, optimizer), (other, its_optimizer)):
            torch.manual_seed(6)
            train(*pair)
        torch.testing.assert_close(state(other)["model"], state(model)["model"], atol=1e-3, rtol=0)


def test_one_plain_process_needs_no_process_group(tmp_path):
    model, optimizer = start(shard=unsharded)
    train(model, optimizer)
    sw.save(tmp_path, model, optimizer)
    other, its_optimizer = start(1, shard=unsharded)
    sw.load(tmp_path, other, its_optimizer)
    assert_equal(state(other, its_optimizer), state(model, optimizer))
    assert not dist.is_initialized()


class Master(torch.optim.Optimizer):
    """Its state has a dtype of its own, and text."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            own = self.state[each]
            own.setdefault("master", each.double()).sub_(
                own.setdefault("kind", "sgd") and each.grad
            )
            each.copy_(own["master"])


OPTIMIZERS = {
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), torch.tensor(0.01), fused=True),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9),
    "master": lambda model: Master(model.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_other_optimizers(tmp_path, name):
    runs = [start(seed, build=Net, optimizer=OPTIMIZERS[name]) for seed in (0, 1)]
    sw.save(tmp_path, *runs[0])
    assert not runs[0][1].state
    train(*runs[0])
    sw.save(tmp_path, *runs[0])
    train(*runs[0])
    sw.load(tmp_path, *runs[1])
    train(*runs[1])
    assert_equal(state(*runs[1]), state(*runs[0]))


class Average:
    def __init__(self, model):
        self.shadow = {name: each.detach() * 0.5 for name, each in model.named_parameters()}

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


class WithExtraState(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_extra_takes(tmp_path):
    def run(seed):
        model, _ = start(seed, build=Net)
        critic = sw.shard(nn.Sequential(WithExtraState(6, 3)))
        critic[0].note = {"seen": torch.arange(seed + 2)}
        temperature = nn.Parameter(torch.rand(2))
        optimizer = torch.optim.Adam([*model.parameters(), temperature])
        extra = {
            "critic": critic,
            "its optimizer": torch.optim.Adam(critic.parameters()),
            "average": Average(model),
            "temperature": temperature,
            "generators": [
                torch.Generator(DEVICE).manual_seed(seed),
                numpy.random.default_rng(seed),
            ],
            "progress": {"best": float(seed), 3: (rank(), seed)},
        }
        return model, optimizer, extra

    def facts(model, optimizer, extra):
        own = (state(extra["critic"], extra["its optimizer"]), extra["average"].shadow)
        draws = torch.rand(2, generator=extra["generators"][0]), extra["generators"][1].random()
        return state(model, optimizer), *own, extra["temperature"].data, draws, extra["progress"]

    model, optimizer, extra = first = run(0)
    train(extra["critic"], extra["its optimizer"])
    plain = {
        "nan": float("inf"),
        "window": collections.deque([1.5], maxlen=4),
        "history": collections.defaultdict(list, loss=[0.1]),
        "where": Path("a/b"),
        "when": datetime.datetime(2001, 2, 3),
        "seen": {1, "b", b"c"},
        "mean": numpy.float32(0.1),
    }
    sw.save(tmp_path, model, optimizer, extra={**extra, **plain})
    model, optimizer, extra = second = run(1)
    held = dict(extra)
    result = sw.load(tmp_path, model, optimizer, extra=extra)
    assert extra.keys() == held.keys() and all(extra[key] is held[key] for key in held)
    assert_equal({key: result[key] for key in plain}, plain)
    assert_equal(facts(*second), full(facts(*first)))
    assert all(isinstance(each, DTensor) for each in extra["average"].shadow.values())


@pytest.mark.ranks(3, **ONE_TRANSPORT)
def test_new_ranks_get_state_of_their_own(tmp_path):
    pair = group_of(0, 1)
    if rank() < 2:
        model, _ = start(mesh=pair)
        random.seed(7)
        sw.save(tmp_path, model, extra={"shard of data": rank(), "step": 4})
    dist.barrier()
    model, _ = start(1)
    extra = {"shard of data": None, "step": None}
    with pytest.raises(OSError, match="shard of data differed among the 2 ranks"):
        sw.load(tmp_path, model, extra=extra)
    sw.load(tmp_path, model, extra=extra, strict=False)
    assert extra == {"shard of data": rank() % 2, "step": 4}
    assert random.random() == random.Random(7).random()  # The ranks had agreed on this one.


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_what_all_ranks_share_is_written_once(tmp_path):
    model = built(Net)
    model.frozen = nn.Embedding(1000, 100)
    sw.save(tmp_path, sw.shard(model, ignore=[model.frozen]))
    assert (
        sum(each.stat().st_size for each in tmp_path.iterdir()) < 1.5 * model.frozen.weight.nbytes
    )
    before = torch.get_rng_state()
    expected = state(model)
    nn.init.zeros_(model.frozen.weight)
    torch.rand(1, device="cpu")
    sw.load(tmp_path, model)
    assert_equal(state(model), expected)
    assert not torch.equal(torch.get_rng_state(), before)  # Weights alone leave it.


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_training_goes_on_while_a_save_is_written(tmp_path):
    model, optimizer = start()
    train(model, optimizer)
    expected, gate, write = state(model, optimizer), threading.Event(), commit.serialized
    commit.serialized = lambda tensor: gate.wait(60) and write(tensor)
    try:
        future = sw.save(tmp_path, model, optimizer, wait=False)
        train(model, optimizer)
        assert not future.done()
    finally:
        gate.set()
        commit.serialized = write
    sw.load(tmp_path, model, optimizer)  # It waits.
    assert future.done()
    assert_equal(state(model, optimizer), expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_torchs_tools_open_ours_and_we_open_theirs(tmp_path):
    def run(seed):
        optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.01 * (1 + seed))  # noqa: E731
        model, optimizer = start(seed, build=Net, optimizer=optimizer)
        model.blocks[1].up.weight = model.blocks[0].up.weight
        optimizer = type(optimizer)(model.parameters(), optimizer.defaults["lr"])
        train(model, optimizer)
        weights, moments = get_state_dict(model, optimizer)
        return model, optimizer, {"model": weights, "optimizer": moments}

    model, optimizer, theirs = run(0)
    expected = state(model, optimizer)
    sw.save(tmp_path / "ours", model, optimizer, extra={"step": 3})
    dcp.save({"app": {**theirs, "step": 3}}, checkpoint_id=tmp_path / "theirs")

    model, optimizer, target = run(1)
    dcp.load(target, checkpoint_id=tmp_path / "ours")
    assert_equal(target, full(theirs))
    with first_rank_only() as is_first:
        if is_first:
            dcp_to_torch_save(tmp_path / "ours", tmp_path / "one.pt")
    converted = torch.load(tmp_path / "one.pt")
    assert_equal(converted["model"], expected["model"])
    assert converted["extra"] == {"step": 3}

    for name in ("theirs", "one.pt"):
        model, optimizer, _ = run(2)
        assert sw.load(tmp_path / name, model, optimizer, extra={"step": 0}) == {"step": 3}
        assert_equal(state(model, optimizer), expected)


@pytest.mark.ranks(2, **ONE_TRANSPORT)
def test_files_of_one_process(tmp_path):
    from safetensors.torch import save_model

    plain, optimizer = start(shard=unsharded)
    torch.manual_seed(3)
    train(plain, optimizer)
    plain.head.weight.data = plain.head.weight.data.t().contiguous().t()
    weights = plain.state_dict()
    with first_rank_only() as is_first:
        if is_first:
            (tmp_path / "folder").mkdir()
            plain.head.weight.data = plain.head.weight.data.contiguous()
            save_model(plain, tmp_path / "folder" / "weights.safetensors")
            torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
            torch.save({f"module._orig_mod.{k}": v for k, v in weights.items()}, tmp_path / "ddp")
            torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "all.pt")
    for name in ("folder", "folder/weights.safetensors", "old.pt", "ddp", "all.pt"):
        model, its_optimizer = start(1)
        # The other rank is sent its parts.
        sw.load(tmp_path / name if rank() == 0 or name == "ddp" else tmp_path / "no" / name, model)
        assert_equal(state(model), state(plain), name)
    sw.load(tmp_path / "all.pt", model, its_optimizer)
    assert_equal(state(model, its_optimizer), state(plain, optimizer))


@pytest.mark.ranks(3, exact=True, **ONE_TRANSPORT)
def test_load_state_dict_between_layouts():
    by_columns = lambda parameter: Shard(parameter.dim() - 1) if parameter.dim() else None  # noqa: E731
    pair, single = group_of(0, 1), group_of(2)
    layouts = [
        sw.shard,
        lambda model: fsdp.fully_shard(model, shard_placement_fn=by_columns),
        lambda model: sw.shard(model, mesh=pair if rank() < 2 else single),
        lambda model: sw.shard(model, mesh=sw.mesh()),
        unsharded,
        sw.shard,
    ]
    source = sw.shard(built(Awkward))
    expected = state(source)
    source.load_state_dict(source.state_dict())
    for seed, layout in enumerate(layouts, 1):
        model, _ = start(seed, shard=layout)
        model.load_state_dict(source.state_dict())
        assert_equal(state(model), expected, f"layout {seed}")
        source = model
