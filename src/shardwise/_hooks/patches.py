"""Everything that shardwise changes for the whole process, once it has sharded a model."""

from shardwise._eager import dispatch, plain_tensors
from shardwise._hooks import backward, optimizers, out_of_memory
from shardwise._modules import late_parameters


def install() -> None:
    dispatch.watch(late_parameters.replace)
    for each in (backward, plain_tensors, optimizers, late_parameters, out_of_memory):
        each.watch()
