"""Quantized weights. Each is sharded as one frozen tensor of bytes, which has codes and scales.

So the engine, offload and checkpoints need to know nothing about them, and no cast can reach them.
bitsandbytes and torchao compute on views of the gathered bytes.
"""

from shardwise._quantized.modules import dequantized, has_quantized, schemes_of
from shardwise._quantized.packing import pack

__all__ = ["dequantized", "has_quantized", "pack", "schemes_of"]
