"""Expert parallelism: experts stay on their ranks, and tokens travel to them.

The experts of a layer form a unit on a mesh of their own. A call of them is an *exchange* in the
engine's schedule, and so is its backward. So a rank that skips the layer, or waits in `join`, still
computes for the others.

    parallelism    finds the experts, and puts the exchange in place of their forward
    exchange       one forward or backward of all ranks' tokens
    local          runs the model's own code on this rank's experts
    arriving       lets shared experts compute while the results travel
    axis           the collectives
"""
