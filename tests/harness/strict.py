"""A transport that exposes the races which gloo hides by finishing early.

Outputs hold NaN until the wait, and the wait fails if an input has changed.
"""

import torch

from shardwise._comm.transport import TRANSPORTS, AllToAll

_unfinished = set()


def _bytes(tensor):
    return tensor.view(torch.uint8)


class _Work:
    def __init__(self, works, inputs, outputs):
        self._inputs, self._outputs = inputs, outputs
        for work in works:
            work.wait()
        for output, _ in outputs:
            _bytes(output).fill_(0xFF)
        _unfinished.add(self)

    def wait(self, *timeout):
        _unfinished.remove(self)
        for tensor, before in self._inputs:
            assert torch.equal(_bytes(tensor), _bytes(before)), "an input changed before the wait"
        for output, result in self._outputs:
            assert (_bytes(output) == 0xFF).all(), "an output was written before the wait"
            output.copy_(result)


class Strict(AllToAll):
    @classmethod
    def owner_sums(cls, ranks):
        """An even number of ranks reduce-scatters, as `collective` does. An odd number sends
        bf16 and fp16 gradients by all-to-all, so a test on two and three ranks covers both."""
        return ranks % 2 == 1

    def _coalesces(self):
        """As on NCCL. It is safe on gloo here, since each operation ends before the next."""
        return True

    def all_gather(self, blocks):
        shadows = [block.clone() for block in blocks]
        pairs = list(zip(blocks, shadows, strict=True))
        inputs = [(block[self.rank], block[self.rank].clone()) for block in blocks]
        others = [rank for rank in range(self.ranks) if rank != self.rank]
        outputs = [(block[rank], shadow[rank]) for block, shadow in pairs for rank in others]
        return [_Work(super().all_gather(shadows), inputs, outputs)]

    def reduce_scatter(self, block, inbox):
        before, shadow = block.clone(), torch.empty_like(inbox)
        works, _ = super().reduce_scatter(before, shadow)
        return [_Work(works, [(block, before)], [(inbox, shadow)])], list(inbox)

    def all_reduce(self, tensor):
        shadow = tensor.clone()
        return [_Work(super().all_reduce(shadow), [], [(tensor, shadow)])]


TRANSPORTS["strict"] = Strict


def check_all_waited():
    count = len(_unfinished)
    _unfinished.clear()
    assert not count, f"{count} operations were never waited for"
