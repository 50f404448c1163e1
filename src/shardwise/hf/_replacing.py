from shardwise._patching import attributes, variables

__all__ = ["attributes", "variables"]
