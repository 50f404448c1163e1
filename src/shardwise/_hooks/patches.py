"""Everything that shardwise changes for the whole process, once it has sharded a model."""

from shardwise._eager import dispatch, plain_tensors
from shardwise._hooks import backward, growth, optimizers, out_of_memory


def install() -> None:
    dispatch.watch(growth.replace)
    for each in (backward, plain_tensors, optimizers, growth, out_of_memory):
        each.watch()
