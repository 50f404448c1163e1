"""Jobs on several hosts, and on more ranks than one machine can run."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import shardwise as sw
from shardwise._comm.control import ControlGroup
from shardwise._comm.votes import Vote
from tests.harness import host_job, network_job
from tests.harness.oracle import assert_same

ROOT = Path(__file__).parent.parent


@contextlib.contextmanager
def two_hosts(network="192.0.2.{}/24"):
    """For each: how to run a command there, its address and its interface."""
    names = [f"sw{os.getpid()}{side}" for side in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands.append("link add {0} netns {0} type veth peer name {1} netns {1}".format(*names))
    for number, name in enumerate(names, 1):
        at_once = " nodad" * (":" in network)  # Else an IPv6 address is unusable for a while.
        commands.append(f"-n {name} address add {network.format(number)} dev {name}{at_once}")
        commands += [f"-n {name} link set {each} up" for each in (name, "lo")]
    try:
        try:
            for command in commands:
                subprocess.run(["ip", *command.split()], check=True, capture_output=True)
            hosts = [
                (["ip", "netns", "exec", name], network.format(number).split("/")[0], name)
                for number, name in enumerate(names, 1)
            ]
        except (OSError, subprocess.CalledProcessError):  # This machine allows no namespaces.
            hosts = [([], "127.0.0.1", "lo" if sys.platform == "linux" else "lo0")] * 2
        yield hosts
    finally:
        for name in names:
            with contextlib.suppress(OSError):
                subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def kill(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (psutil.Process(agent.pid), *psutil.Process(agent.pid).children()):
            process.kill()
    agent.wait()


@pytest.mark.slow
def test_a_host_dies_and_the_other_resumes_alone(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        agents = []
        for (there, address, interface), name in zip(hosts, ("kept", "doomed"), strict=True):
            (tmp_path / name).mkdir()
            waits = f"is_host={name == 'kept'},keep_alive_interval=1,last_call_timeout=1"
            command = [*there, sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2"]
            command += ["--nproc-per-node=1", "--max-restarts=2", f"--local-addr={address}"]
            command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0][1]}:{port}"]
            command += ["--rdzv-id=job", f"--rdzv-conf={waits}", host_job.__file__, tmp_path]
            variables = {"GLOO_SOCKET_IFNAME": interface, "PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}
            variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            log = stack.enter_context((tmp_path / name / "log").open("w"))
            options = {"cwd": tmp_path / name, "stdout": log, "stderr": log}
            agents.append(subprocess.Popen(command, env={**os.environ, **variables}, **options))
            stack.callback(kill, agents[-1])
        while len(list(tmp_path.glob("paused-*"))) < 2 and agents[0].poll() is None:
            time.sleep(0.1)
        kill(agents[1])
        code = agents[0].wait(200)
    output = (tmp_path / "kept" / "log").read_text()
    assert code == 0 and "From step 0, on 2 ranks of 2 hosts" in output, output
    assert "From step 3, on 1 ranks of 1 hosts" in output

    expected, resumed = host_job.start(), host_job.start()
    optimizer = torch.optim.AdamW(expected.parameters())
    for step in range(host_job.STEPS):
        host_job.train(expected, optimizer, step, 0, 1)
    sw.load(tmp_path / "run", resumed)
    assert_same(resumed.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("network", "starter"), [("192.0.2.{}/24", "shardwise"), ("2001:db8::{}/64", "user")]
)
def test_hosts_find_their_network_without_gloo_socket_ifname(network, starter, tmp_path):
    """The rendezvous host knows itself as localhost, as in a container."""
    with two_hosts(network) as hosts, contextlib.ExitStack() as stack:
        if not hosts[0][0]:
            pytest.skip("This machine allows no network namespaces.")
        variables = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"}
        variables |= {"WORLD_SIZE": "2", "MASTER_PORT": "29500", "SHARDWISE_TIMEOUT": "60"}
        variables |= {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}", "CUDA_VISIBLE_DEVICES": ""}
        processes = []
        for rank, (there, _, interface) in enumerate(hosts):
            own = {"RANK": str(rank), "MASTER_ADDR": hosts[0][1] if rank else "localhost"}
            command = [*there, sys.executable, network_job.__file__, starter, interface]
            log = stack.enter_context((tmp_path / f"log-{rank}").open("w"))
            processes.append(subprocess.Popen(command, env=variables | own, stdout=log, stderr=log))
            stack.callback(kill, processes[-1])
        codes = [process.wait(120) for process in processes]
    assert codes == [0, 0], [log.read_text() for log in sorted(tmp_path.iterdir())]


@pytest.mark.parametrize("ranks", [512, 8192])
def test_a_round_takes_a_logarithmic_number_of_messages_and_connections(ranks):
    """The real `agree`, on a wire that returns what it is given."""
    sent, peers, done = [], set(), SimpleNamespace(wait=lambda _: None)

    def send(tensors, target, tag):
        sent.append(tensors[0].numel())
        peers.add(target)
        control._inbox_tensor[: sent[-1]] = tensors[0]
        return done

    control = ControlGroup.__new__(ControlGroup)
    inbox = torch.empty(1000, dtype=torch.uint8)
    vars(control).update(rank=5, ranks=ranks, is_fake=False, _inbox=inbox.numpy())
    control._inbox_tensor = inbox
    control.watchdog = SimpleNamespace(waiting=lambda _: contextlib.nullcontext(), patience=None)
    control._control = SimpleNamespace(send=send, recv=lambda _, rank, tag: peers.add(rank) or done)
    control.agree(Vote({"kind": 1}, {"used": 3}), "the test")
    assert len(sent) == math.log2(ranks) and len(peers) < 2 * math.log2(ranks)
    assert max(sent) < 100
