"""Any box of a recorded result is what the operations give on real tensors."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise._files import boxes
from shardwise._files.deferred import Deferred
from shardwise._files.stored import Stored
from tests.files.test_readers import box_in
from tests.harness.runs import assert_equal


class Counted(Stored):
    def __init__(self, tensor):
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), tensor.dtype
        self.elements = 0

    def read(self, box, out):
        self.elements += boxes.numel(box)
        out.copy_(boxes.view(self.tensor, self.box, box))


MOVES = {
    "stack": lambda x, dim: torch.stack([x, x.clone()], dim),
    "cat": lambda x, dim: torch.cat([x, x.narrow(dim, 0, 1)], dim),
    "chunk": lambda x, dim: x.chunk(2, dim)[-1].contiguous(),
    "transpose": lambda x, dim: x.transpose(dim, -1),
    "select": lambda x, dim: x.select(dim, -1).unsqueeze(0),
    "round": lambda x, dim: x.bfloat16().float(),
}
OTHERS = {
    "interleave": lambda x, dim: x.transpose(0, dim).reshape(x.shape),
    "every other": lambda x, dim: x[::2],
    "scale": lambda x, dim: x * 3 + torch.ones(x.shape),
    "pad": lambda x, dim: torch.cat([x, x.new_zeros(x.shape)], dim),
    "edit": lambda x, dim: [y := x.clone(), y[0].zero_(), y.data.add_(1)][0],
}


@settings(max_examples=200)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.sampled_from([*MOVES, *OTHERS]), max_size=4),
    st.data(),
)
def test_any_box_of_any_result(shape, names, data):
    real = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    recorded = Deferred(origin := Counted(real))
    for name in names:
        operation, dim = (MOVES | OTHERS)[name], data.draw(st.integers(-real.dim(), real.dim() - 1))
        real, recorded = operation(real, dim), operation(recorded, dim)
    box = data.draw(box_in(real.shape))
    assert_equal(recorded.stored.get(box), boxes.view(real, recorded.stored.box, box))
    if set(names) <= set(MOVES):
        assert origin.elements == boxes.numel(box)
