"""Runs an FSDP2 program as it is, with our functions in place of torch's."""

import sys
import warnings

from torch.distributed import fsdp as stock

from shardwise import _launching
from shardwise import fsdp as ours
from shardwise._weights.unit import ShardedWeight

_USAGE = """usage: torchrun --nproc-per-node N -m shardwise.fsdp SCRIPT [ARGS]
       torchrun --nproc-per-node N -m shardwise.fsdp -m MODULE [ARGS]

Runs the program with shardwise's fully_shard in place of torch's."""


def main(arguments: list[str]) -> None:
    run = _launching.read_command(arguments, "shardwise.fsdp", _USAGE)
    for name in ("fully_shard", "register_fsdp_forward_method", "share_comm_ctx"):
        if hasattr(stock, name):
            _launching.replace_everywhere(getattr(stock, name), getattr(ours, name))
    try:
        run()
    finally:
        if not ShardedWeight.count and _launching.has_ended_well():
            warnings.warn(
                "The program did not call fully_shard in this process, so shardwise sharded "
                "nothing. If it starts processes of its own, run the script that those run.",
                stacklevel=1,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
