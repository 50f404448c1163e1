"""Options that change how a block computes: mixed precision, recompute and compile."""
