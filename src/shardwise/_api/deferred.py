"""`deferred_init`."""

import contextlib
from collections.abc import Iterator

from shardwise._deferred.recording import recording
from shardwise._hooks import patches


@contextlib.contextmanager
def deferred_init() -> Iterator[None]:
    """Build a model without memory. `shard` then replays what its constructor did.

        with shardwise.deferred_init():
            model = MyModel()
        shardwise.shard(model)

    Rank 0 computes one weight at a time, from its own seed, and each rank keeps its part.
    On CPU ranks the values are exactly those of one process. On a device the random numbers are
    drawn there, and do not depend on the mesh.
    """
    patches.for_deferred_init()
    with recording():
        yield
