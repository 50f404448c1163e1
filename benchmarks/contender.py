"""One rank of one contender's training steps. `compare.measure` starts this."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from machine import clock, multiply_bf16_in_fp32, peak_bytes, reset_peak
from peers import PEERS, Options
from workloads import Workload, batches_of, model_of

WARM_UP_STEPS = 2


def main(contender, workload, options, steps, matmul, result):
    workload, options = Workload(**workload), Options(**options)
    if contender.startswith("shardwise"):
        os.environ["SHARDWISE_TRANSPORT"] = contender.split()[-1]
    torch.set_num_threads(1)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    _kernels = multiply_bf16_in_fp32() if matmul == "fp32" else None

    with torch.device("meta"):
        model_of(workload)  # Transformers and PEFT import most of their code on first use.
    reset_peak(device)
    imported = peak_bytes(device)
    model = model_of(workload)
    parameters = model.num_parameters()
    step = PEERS[contender](model, device, options)
    batches = batches_of(workload, dist.get_rank() // options.tensor, device)
    seconds, losses = [], []
    for number in range(WARM_UP_STEPS + steps):
        if number == WARM_UP_STEPS:
            reset_peak(device)
        start = clock(device)
        loss = step(batches)
        seconds.append(clock(device) - start)
        losses.append(loss.item())

    peak = peak_bytes(device)
    memory = torch.tensor([peak, peak - imported], device=device)
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        found = {"seconds": seconds[WARM_UP_STEPS:], "losses": losses, "parameters": parameters}
        found["peak"], found["growth"] = memory.tolist()
        Path(result).write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
