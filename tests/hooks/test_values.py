"""Arguments and outputs of any shape, with and without mixed precision."""

import dataclasses

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.harness.models import Net, net_with
from tests.harness.oracle import BF16, assert_same, check

pytestmark = pytest.mark.ranks(2, transports=("p2p",))
CASTS = sw.Precision(torch.bfloat16, cast_forward_inputs=True)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    note: str = ""


@pytest.mark.parametrize("name", ["none", "bf16", "casts"])
def test_the_model_sees_the_callers_own_containers(name):
    precision = {"none": None, "bf16": "bf16", "casts": CASTS}[name]

    def forward(self, table, items, *, batch):
        assert table["x"] is items[0] is batch.x
        assert table["x"].dtype == (self.head.weight if precision is CASTS else x).dtype
        assert table["ids"].dtype == torch.int64
        table["written"] = batch.note = "yes"
        items.append(self.head(table["x"]))
        return table, items, batch

    model = sw.shard(net_with(forward)(), precision=precision)
    x = torch.randn(3, 6)
    table, items, batch = {"x": x, "ids": torch.arange(3)}, [x], Batch(x)
    returned = model(table, items, batch=batch)
    assert all(a is b for a, b in zip(returned, (table, items, batch), strict=True))
    assert table["written"] == batch.note == "yes"
    assert table["x"] is items[0] is batch.x is x
    items[1].sum().backward()
    assert model.head.weight.grad is not None


@pytest.mark.parametrize("precision", ["bf16", CASTS], ids=["bf16", "casts"])
def test_an_input_edited_in_place_is_edited_for_the_caller(precision):
    def forward(self, x, cache):
        cache[0] = 2.0
        return self.head(x)

    model = sw.shard(net_with(forward)(), precision=precision)
    for mode in (torch.enable_grad, torch.inference_mode):
        cache = torch.full((3,), 1 / 3)
        with mode():
            model(torch.randn(3, 6), cache)
        assert_same(cache, torch.tensor([2, 1 / 3, 1 / 3]), rtol=0, atol=0)


def test_outputs_inside_any_object():
    def forward(self, x):
        return {"all": [torch.distributions.Normal(Net.forward(self, x), 1.0), None, "text"]}

    def program(model, rank, step):
        model(torch.randn(3, 6))["all"][0].log_prob(torch.zeros(5)).mean().neg().backward()

    check(net_with(forward), program)


def test_a_weight_returned_from_forward_is_not_overwritten():
    def forward(self, x):
        return self.blocks[0].up.weight, self.blocks[1].up.weight.t(), Net.forward(self, x)

    def program(model, rank, step):
        first, second, output = model(torch.randn(3, 6))
        model(torch.randn(3, 6))
        ((first @ second).mean() + output.mean()).backward()
        return first.detach().clone(), second

    check(net_with(forward), program)


def test_fp32_tensors_that_the_model_makes_itself():
    def forward(self, x):
        return self.head(self.blocks[0](self.stem(x) + torch.ones(6)).float()).float()

    check(net_with(forward), precision="bf16", tolerance=BF16)


def test_separate_dtypes():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
    model.register_buffer("table", torch.ones(2))
    precision = sw.Precision(torch.bfloat16, None, torch.float64, torch.bfloat16)
    sw.shard(model, precision=precision)
    assert model(torch.randn(3, 6)).dtype == torch.float64
    assert model.table.dtype == torch.bfloat16
    assert model[1].running_mean.dtype == torch.float32


def test_inputs_are_left_alone_on_request():
    precision = sw.Precision(torch.bfloat16, cast_forward_inputs=False)
    model = sw.shard(net_with(lambda self, x: x.dtype)(), precision=precision)
    assert model(torch.ones(1)) == torch.float32


def test_the_models_dtype_is_that_of_the_computation():
    def forward(self):
        first = next(self.parameters())
        return first.dtype, first.new_zeros(2), isinstance(self.head.weight, nn.Parameter)

    dtype, zeros, is_parameter = sw.shard(net_with(forward)(), precision="bf16")()
    assert dtype == zeros.dtype == torch.bfloat16
    assert type(zeros) is torch.Tensor
    assert is_parameter
