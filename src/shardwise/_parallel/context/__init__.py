"""Context parallelism: the ranks along an axis each compute a part of the same sequence.

Every rank gets the entire batch, so the model builds its own masks and positions. From the first
block on, the hidden states are `SequencePart`s. Such a tensor has the shape that it has in one
process, and holds this rank's tokens. An operation runs on those tokens alone if `rules.py` proves
that right. Attention trades tokens for heads. Anything else runs on the gathered sequence.

Gradients need no special care. Each collective's backward is its adjoint, so the mean of the ranks'
gradients for a weight is the true one, and the engine takes that mean as for any data ranks.

    parallelism    the hooks: where the sequence is split, and what leaves the model
    compiled       compiles the modules of a block that treat each token alone
    dispatch       what each operation on a part does
    attention      trades tokens for heads, and back
    rules          the operations that need no other rank's tokens
    part           the tensor class
    axis           the collectives
"""
