"""Running a forward or a backward: all-gathers, reduce-scatters, and their order on all ranks.

Each file imports only those below it in this list, so a step can be read from the top down.

    runtime            a module is called, and reads a weight
    generation         which units `generate` keeps between its tokens
    autograd           the nodes that turn shards into weights, and gradients into reduce-scatters
    saved_weights      frees the weights that autograd saved, and all-gathers them again in backward
    passes             opens and closes one forward or backward on all ranks
    agreement          checks that all ranks are at the same point
    lone_call          runs a forward that only one rank has come to
    lone_ranks         serves a rank that reads alone, and refuses one that edits alone
    transfer           sends that rank the other ranks' parts
    cache              which units are unsharded, and when they are freed
    collectives        starts the engine's all-gathers and reduce-scatters
    executor           runs the schedule's commands
    schedule           the order of collectives, as commands
    gradients          reductions in flight, and their results
    all_gather         one bucket's all-gather
    reduce_scatter     one bucket's reduce-scatter
"""
