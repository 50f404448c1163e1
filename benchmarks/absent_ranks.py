"""Stands in for the other ranks of torch's fake process group, on one accelerator.

The fake group's own collectives would distort a comparison. Depending on torch's version they leave
their outputs uninitialised, and a GPU multiplies NaN or zeros faster than real numbers, or they
launch a copy for each rank on the compute stream. These act as if every rank held the same data.
They run on a stream of their own, as NCCL's do, so compute can overlap them.
"""

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


class _Work:
    def __init__(self, event, tensors):
        self._event = event
        self._tensors = tensors  # The allocator must not reuse them before the wait.

    def wait(self, timeout=None):
        torch.accelerator.current_stream().wait_event(self._event)
        self._tensors = None
        return True


def _as_rows(output, own):
    """In the widest dtype that fits, so that the copy's speed does not depend on the caller's."""
    sizes = (own.nbytes, own.data_ptr(), output.data_ptr())
    dtype = torch.uint8 if any(each % 8 for each in sizes) else torch.int64
    own = own.view(-1).view(dtype)
    rows = output.view(-1).view(dtype).view(-1, len(own))
    return rows[1:] if own.data_ptr() == rows.data_ptr() else rows, own


class AbsentRanks:
    """Starts the fake group, as its rank 0, and replaces its all-gathers and reduce-scatters."""

    def __init__(self, ranks, device):
        devices = dist.Backend.backend_capability["fake"]
        devices += [device.type] * (device.type not in devices)
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        self.writes = True
        """If false, collectives launch nothing, and their outputs are garbage."""
        self.calls = {"gathers": 0, "reduces": 0}
        self._ranks, self._stream = ranks, torch.Stream(device)
        replacements = {  # By the method's names in older and newer versions of torch.
            ("_allgather_base", "all_gather_single"): self._gather,
            ("allgather_into_tensor_coalesced", "all_gather_single_coalesced"): self._gather_all,
            ("_reduce_scatter_base", "reduce_scatter_single"): self._reduce_scatter,
        }
        for names, method in replacements.items():
            for name in names:
                if hasattr(dist.ProcessGroup, name):
                    setattr(dist.ProcessGroup, name, staticmethod(method))

    def _run(self, kind, write, tensors):
        self.calls[kind] += 1
        self._stream.wait_stream(torch.accelerator.current_stream())
        if self.writes:
            with self._stream, torch.no_grad():
                write()
        return _Work(self._stream.record_event(), tensors)

    def _gather(self, output, own, options=None):
        return self._gather_all([output], [own])

    def _gather_all(self, outputs, owns, options=None):
        def write():
            for rows, own in map(_as_rows, outputs, owns):
                rows.data.copy_(own)  # A collective does not move autograd's version counter.

        return self._run("gathers", write, (outputs, owns))

    def _reduce_scatter(self, output, parts, options):
        factor = self._ranks if options.reduceOp == dist.ReduceOp.SUM else 1

        def write():
            torch.mul(parts.view(self._ranks, -1)[0], factor, out=output.view(-1))

        return self._run("reduces", write, (output, parts))
