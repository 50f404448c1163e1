"""Lightning's `Trainer` and Fabric on shardwise.

    from shardwise.lightning import ShardwiseStrategy

    trainer = lightning.Trainer(strategy=ShardwiseStrategy(recompute=True), precision="bf16-mixed")

Importing this also registers `strategy="shardwise"` with both.
"""

try:
    from lightning.fabric.strategies import STRATEGY_REGISTRY
    from lightning.pytorch.strategies import StrategyRegistry
except ImportError as error:
    raise ImportError(
        "shardwise.lightning needs Lightning. Run: pip install 'shardwise[lightning]'"
    ) from error

from shardwise.lightning._strategy import ShardwiseStrategy

ShardwiseStrategy.register_strategies(StrategyRegistry)
ShardwiseStrategy.register_strategies(STRATEGY_REGISTRY)

__all__ = ["ShardwiseStrategy"]
