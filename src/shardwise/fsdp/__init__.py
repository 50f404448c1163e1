"""FSDP2's interface on shardwise's engine. A script moves over by changing its import:

from shardwise.fsdp import MixedPrecisionPolicy, fully_shard
"""

from shardwise.fsdp._module import FSDPModule, UnshardHandle
from shardwise.fsdp._policies import (
    CPUOffloadPolicy,
    DataParallelMeshDims,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from shardwise.fsdp._sharding import fully_shard, register_fsdp_forward_method, share_comm_ctx

__all__ = [
    "CPUOffloadPolicy",
    "DataParallelMeshDims",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "fully_shard",
    "register_fsdp_forward_method",
    "share_comm_ctx",
]
