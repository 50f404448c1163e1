"""A language model's own loss, without its logits ever being whole in memory.

While the model's forward runs with labels (`forward.py`), its head (`head.py`) returns logits that
only record what is done to them (`logits.py`, `steps.py`). At the cross-entropy, the head and those
steps run on one chunk of tokens at a time (`chunks.py`). So no model needs code of its own.
"""

from shardwise._transforms.fused_loss.forward import attach, check

__all__ = ["attach", "check"]
