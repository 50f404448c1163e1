"""What the name of a mesh's axis says, in the words of shardwise, torchtitan and Accelerate."""

import enum


class Meaning(enum.Enum):
    NONE = "nothing"
    """The axis is read by its position."""
    DATA = "data parallelism"
    """Its ranks take different batches. Its position says whether it replicates or shards."""
    REPLICATE = "replicate"
    SHARD = "shard"
    TENSOR = "tensor"
    PIPELINE = "pipeline parallelism"
    CONTEXT = "context parallelism"
    EXPERT = "expert parallelism"


FOREIGN = (Meaning.PIPELINE, Meaning.CONTEXT, Meaning.EXPERT)
"""Kinds of parallelism that shardwise has no axis for."""

_WORDS = {
    Meaning.DATA: ("dp", "edp", "data", "batch", "loss"),
    Meaning.REPLICATE: ("replicate",),
    Meaning.SHARD: ("shard", "fsdp", "efsdp"),
    Meaning.TENSOR: ("tensor", "tp", "etp", "model", "mp"),
    Meaning.PIPELINE: ("pp", "pipeline", "pipe", "stage"),
    Meaning.CONTEXT: ("cp", "sp", "context", "seq", "sequence"),
    Meaning.EXPERT: ("ep", "expert"),
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words}

# Flattening joins names with "_". Whoever flattens an axis into a data axis, as in "dp_shard_cp",
# means to average gradients over it. That is never right for a pipeline's stages.
_PRECEDENCE = (
    *(Meaning.PIPELINE, Meaning.SHARD, Meaning.REPLICATE, Meaning.DATA),
    *(Meaning.EXPERT, Meaning.CONTEXT, Meaning.TENSOR),
)


def meaning_of(name: str) -> Meaning:
    found = {_MEANINGS.get(word) for word in name.lower().split("_")}
    return next((each for each in _PRECEDENCE if each in found), Meaning.NONE)


def refusal(names: tuple[str, ...], axis: int) -> str:
    """Why an axis with a foreign meaning cannot be trained over, and what to pass instead."""
    name, meaning = names[axis], meaning_of(names[axis])
    others = [each for each in names if meaning_of(each) not in FOREIGN]
    part = f"mesh[{', '.join(map(repr, others or ['dp_shard']))}]"
    cure = f"Pass the axes to train over, as in {part}."
    if meaning is Meaning.CONTEXT:
        data = [each for each in others if meaning_of(each) in (Meaning.SHARD, Meaning.DATA)]
        joined = ", ".join(map(repr, [*data[-1:], name]))
        cure = (
            "To have shardwise split the sequence, pass shardwise.mesh(context=N) to shard(). "
            "If your code splits the sequence along it, shard over it too: pass the axis "
            f"mesh[{joined}]._flatten('dp_shard_cp') in its place."
        )
    return (
        f"The mesh's axis {name!r} stands for {meaning.value}, and shardwise only replicates, "
        f"shards and splits tensors. {cure} If the name means something else, rename the axis."
    )
