"""The steps of sharding a model. All that can fail come before the first change to it."""
