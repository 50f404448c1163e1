"""Small training runs, and exact comparisons, for the tests of saving and loading."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from tests.harness.models import Net
from tests.harness.oracle import full, rank

ONE_TRANSPORT = {"transports": ("p2p",)}
"""Files do not go through the transports."""


class Awkward(Net):
    """With everything that a checkpoint can lose."""

    def __init__(self):
        super().__init__(depth=2)
        self.norm = nn.BatchNorm1d(6)
        self.drop = nn.Dropout(0.3)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.table = nn.Parameter(torch.randn(1, 1001, 6))
        self.one_row = nn.Parameter(torch.randn(1, 6))
        self.nothing = nn.Parameter(torch.empty(0, 3))
        self.unused = nn.Linear(2, 2)
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.stem.requires_grad_(False)

    def forward(self, x):
        x = self.drop(self.norm(x)) * self.scale + self.table[0, :3] + self.one_row
        return super().forward(x)


def adamw(model):
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for p in named.values() if p.dim() > 1]},
        {"params": []},
        {"params": [p for p in named.values() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


def start(seed=0, shard=sw.shard, build=Awkward, optimizer=adamw, **options):
    torch.manual_seed(seed)
    model = shard(build(), **options)
    torch.manual_seed(100 * seed + (rank() if dist.is_initialized() else 0))
    return model, optimizer(model)


def unsharded(model):
    return model


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(3, 6)).square().mean().backward()
        optimizer.step()


def state(model, optimizer=None):
    """Whole copies of everything."""
    found = {"model": dict(model.state_dict())}
    if optimizer is not None:
        found |= optimizer.state_dict()
    clone = lambda each: each.clone() if isinstance(each, torch.Tensor) else each  # noqa: E731
    return torch.utils._pytree.tree_map(clone, full(found))


def assert_equal(actual, expected, what=""):
    assert type(actual) is type(expected) or isinstance(actual, (dict, torch.Tensor)), what
    if isinstance(expected, torch.Tensor):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(full(actual), expected, msg=lambda t: f"{what}: {t}", **exactly)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), what
        for key in expected:
            assert_equal(actual[key], expected[key], f"{what}.{key}")
    elif isinstance(expected, (list, tuple)):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal(*pair, f"{what}.{index}")
    else:
        assert actual == expected, what


def first_ranks(value):
    shared = [value]
    dist.broadcast_object_list(shared)
    return shared[0]


@contextlib.contextmanager
def first_rank_only():
    """Yields whether this is the rank that changes files. The others wait for it."""
    dist.barrier()
    yield rank() == 0
    dist.barrier()


@functools.cache
def group_of(*members):
    return dist.new_group(list(members))
