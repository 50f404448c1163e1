"""What shardwise keeps on a model's modules, and what `module.weight` returns."""
