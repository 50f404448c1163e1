"""Where the engine attaches to modules, parameters and optimizers."""
