"""Whether communication overlaps compute, on a link that takes as long as the compute does.

Two ranks run in network namespaces, whose link is shaped. That needs root and iproute2.
"""

import argparse
import contextlib
import os
import subprocess

import torch
from compare import measure
from machine import default_matmul
from peers import Options
from workloads import Workload, model_of

ADDRESSES = ("10.77.0.1", "10.77.0.2")
CONTENDERS = {
    "FSDP2": ("FSDP2", False),
    "shardwise, p2p": ("shardwise, p2p", False),
    "shardwise, collective": ("shardwise, collective", False),
    "shardwise, all-to-all": ("shardwise, all-to-all", False),
    "shardwise, p2p, 8-bit weights": ("shardwise, p2p", True),
}


def run(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def two_hosts():
    names = [f"shardwise-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            run(f"ip -n {name} link set wire up mtu 9000")
            run(f"ip -n {name} link set lo up")
        yield names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    settings = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    workload = Workload(tokens=settings.tokens)
    matmul = default_matmul()
    with torch.device("meta"):
        bits = model_of(workload).num_parameters() // 2 * 3 * 16

    with two_hosts() as names:
        prefixes = [f"ip netns exec {name} env GLOO_SOCKET_IFNAME=wire".split() for name in names]

        def seconds(contender, eight_bits=False):
            job = (contender, workload, Options(eight_bits=eight_bits), settings.steps, matmul)
            return min(measure(*job, prefixes, ADDRESSES[0])["seconds"])

        compute = seconds("floor")
        unshaped = {label: seconds(*each) for label, each in CONTENDERS.items()}
        rate = round(bits / compute / 1e6)
        for name in names:
            run(f"tc -n {name} qdisc add dev wire root tbf rate {rate}mbit burst 256kb limit 16mb")
        wire = seconds("wire")
        print(f"At {rate} Mbit/s: compute alone {compute:.2f} s, the bytes alone {wire:.2f} s.")
        print(f"{'':34}{'step, s':>8}{'of the larger':>15}{'unshaped, s':>13}{'of that':>9}")
        for label, each in CONTENDERS.items():
            step, fast = seconds(*each), unshaped[label]
            line = f"{label:34}{step:8.2f}{step / max(compute, wire):15.2f}"
            print(f"{line}{fast:13.2f}{step / fast:9.2f}", flush=True)


if __name__ == "__main__":
    main()
