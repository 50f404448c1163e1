"""How fast ranks compute and talk. These are round, sustained figures, and none was measured."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwise._planner.ledger import Work


@dataclass(frozen=True)
class Cluster:
    """Rates are for one rank, in 1e12 operations or 1e9 bytes a second, each way."""

    name: str
    tflops: float
    """Of products in 16 bits."""
    fp32_tflops: float
    memory_gbps: float
    link_gbps: float
    """Within a host."""
    network_gbps: float
    host_gbps: float
    """To host memory, and of the optimizer there."""
    ranks_per_host: float = 8
    latency_us: float = 10

    def seconds_for(self, work: Work) -> float:
        products = work.narrow_flops / self.tflops + work.wide_flops / self.fp32_tflops
        return products / 1e12 + work.nbytes / self.memory_gbps / 1e9

    def seconds_to_send(self, nbytes: float, ranks: int, stride: int) -> float:
        """Among `ranks` that are `stride` apart. Those of one host pool their network links."""
        if ranks == 1:
            return 0.0
        rate = self.link_gbps
        if ranks * stride > self.ranks_per_host:
            rate = min(rate, self.network_gbps * max(self.ranks_per_host // stride, 1))
        return nbytes / rate / 1e9 + self.latency_us * 1e-6 * math.ceil(math.log2(ranks))

    def seconds_to_exchange(self, nbytes: float, ranks: int, stride: int) -> float:
        """An all-to-all. What leaves the host goes over each rank's own link."""
        far = max(ranks - max(self.ranks_per_host // stride, 1), 0) / (ranks - 1)
        slowest = max(far / self.network_gbps, (1 - far) / self.link_gbps)
        return nbytes * slowest / 1e9 + self.latency_us * 1e-6


PRESETS = {
    each.name: each
    for each in (
        Cluster("a100", 220, 17, 1600, 230, 20, 20),
        Cluster("h100", 650, 45, 2700, 360, 42, 45),
        Cluster("h200", 650, 45, 3900, 360, 42, 45),
        Cluster("b200", 1400, 60, 6400, 650, 42, 45),
        Cluster("pcie", 170, 40, 700, 15, 1.2, 20, latency_us=30),
        Cluster("cpu", 0.15, 0.05, 5, 1, 0.15, 5, latency_us=200),
    )
}
SPEEDS = tuple(field.name for field in dataclasses.fields(Cluster)[1:])


def read_cluster(given: Any, device: str) -> Cluster:
    speeds = dict(given) if isinstance(given, Mapping) else {"preset": given}
    name = speeds.pop("preset", None) or ("cpu" if device == "cpu" else "h100")
    if not isinstance(name, str) or name.lower() not in PRESETS:
        raise ValueError(f"There is no cluster {name!r:.40}. Use one of {', '.join(PRESETS)}.")
    for key, value in speeds.items():
        if key not in SPEEDS:
            raise ValueError(f"cluster has no {key!r:.40}. It has preset, {', '.join(SPEEDS)}.")
        if type(value) not in (int, float) or not 1e-6 <= value < math.inf:
            raise ValueError(f"cluster: {key}={value!r:.40} is impossible. Use a positive number.")
    preset = PRESETS[name.lower()]
    if "tflops" in speeds:
        speeds.setdefault("fp32_tflops", speeds["tflops"])
    return dataclasses.replace(
        preset, name=preset.name + " with given speeds" * bool(speeds), **speeds
    )
