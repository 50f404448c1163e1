"""The public functions, and the steps of sharding a model."""
