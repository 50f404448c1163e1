"""Batches that are still on the host, and weights that are moved."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._weights import edit_tracker
from tests.harness.devices import DEVICE
from tests.harness.models import Block, Net, llama, net_with
from tests.harness.oracle import BF16, assert_same, built, check, is_sharded, plain_step

pytestmark = pytest.mark.ranks(2, 4)


@pytest.mark.parametrize(
    "options", [{}, {"offload": True}, {"recompute": True}, {"precision": "bf16"}], ids=str
)
def test_a_model_and_its_batches_on_the_host(options):
    def program(model, rank, step):
        return plain_step(model, rank, step).float()

    model = check(
        Net, program, clip=0.5, tolerance=BF16 if "precision" in options else None, **options
    )
    assert model(torch.ones(1, 6)).device.type == DEVICE


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    rest: dict


def test_containers_are_searched_and_given_back():
    def forward(self, batch, *, scale, num_items_in_batch):
        x = batch.x + batch.rest["shifts"][0]
        return Net.forward(self, x) * torch.stack([scale, num_items_in_batch]).sum()

    def program(model, rank, step):
        batch = Batch(torch.randn(3, 6, requires_grad=True), {"shifts": [torch.randn(6)]})
        output = model(batch, scale=torch.tensor(2.0), num_items_in_batch=torch.tensor(1.0))
        output.square().mean().backward()
        assert batch.x.is_cpu and batch.rest["shifts"][0].is_cpu
        return output, batch.x.grad

    check(net_with(forward), program)


def test_an_edit_reaches_the_callers_tensor_unless_another_argument_overlaps_it():
    model, x = sw.shard(net_with(lambda self, a, b: self.head(a.mul_(2)))()), torch.ones(4, 6)
    with torch.no_grad():
        model(x[:2], x[2:])
        assert x[:, 0].tolist() == [2, 2, 1, 1]
        with pytest.raises(RuntimeError, match="shares memory with another"):
            model(x, x[:2])


def test_a_pinned_batch_may_be_refilled_at_once():
    model, batch = sw.shard(built(Net)), torch.ones(3, 6).pin_memory()
    output = model(batch)
    batch.zero_()
    assert_same(output, built(Net)(torch.ones(3, 6)))


def test_generate_parts_and_a_gathered_model_take_batches_from_the_host():
    plain, model, tokens = built(llama), sw.shard(built(llama)), torch.tensor([[5, 6, 7]])
    assert_same(*(each.generate(tokens, max_new_tokens=3) for each in (model, plain)))
    with torch.no_grad():
        assert_same(*(each.model.embed_tokens(tokens) for each in (model, plain)))
        with sw.gathered(model):
            assert_same(model(tokens).logits, plain(tokens).logits)


class Counting(Block):
    def forward(self, x, lengths):
        assert lengths.is_cpu
        return super().forward(x) * lengths.sum().item()


@pytest.mark.parametrize("way", ["plain", "recompute", "checkpoint", "whole", "gathered"])
def test_what_the_model_puts_on_the_host_stays_there(way):
    def forward(self, x):
        x, lengths = self.stem(x), torch.ones(1)
        for block in self.blocks:
            recomputes = way == "checkpoint"
            x = (
                checkpoint(block, x, lengths, use_reentrant=False)
                if recomputes
                else block(x, lengths)
            )
        return self.head(x)

    def program(model, rank, step):
        x = torch.randn(3, 6, requires_grad=True)
        if way == "gathered" and is_sharded(model):
            with sw.gathered(model), torch.no_grad():
                model(x)
        output = checkpoint(model, x, use_reentrant=True) if way == "whole" else model(x)
        output.square().mean().backward()

    blocks = lambda self: setattr(self, "blocks", nn.ModuleList(Counting() for _ in range(2)))  # noqa: E731
    check(net_with(forward, blocks), program, recompute=way == "recompute")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(6, 6)

    def forward(self, x):
        self.rnn.flatten_parameters()  # Many models do, for DataParallel's sake.
        return self.rnn(x)[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options", [{}, {"recompute": True}, {"compile": {"backend": "eager"}}], ids=str
)
def test_flattening_an_rnn_is_no_edit(kind, options):
    write_back, edited = edit_tracker.write_back, []
    edit_tracker.write_back = lambda weight, *rest: (
        edited.append(weight.name),
        write_back(weight, *rest),
    )
    try:
        model = check(lambda: Net(2, lambda: Recurrent(kind)), **options)
        plain_step(copy.deepcopy(model), 0, 0)
    finally:
        edit_tracker.write_back = write_back
    assert edited == []


def test_an_edit_to_a_flattened_rnn_is_kept():
    def forward(self, x):
        x = Net.forward(self, x)
        with torch.no_grad():
            self.extra(x[:, :3])
            self.extra.bias_hh_l0.add_(1)
        return x

    check(net_with(forward, lambda self: setattr(self, "extra", nn.GRU(3, 3))))


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    def program(model, rank, step):
        packed = rnn.pack_sequence([torch.randn(3, 6), torch.randn(2, 6)])
        model(packed)[0].data.square().mean().backward()

    check(lambda: nn.GRU(6, 6), program)


def test_shards_that_were_moved_away_are_named_until_they_are_back():
    model, x = sw.shard(built(Net)), torch.ones(3, 6)
    with pytest.raises(RuntimeError, match=r"stem\.weight has been moved to cpu.*offload=True"):
        model.cpu()(x)
    assert_same(model.to(DEVICE)(x), built(Net)(x))
