"""Train a tiny form of each of transformers' causal language models with each option.

Each must match one process, or be refused.

torchrun --nproc-per-node 2 -m scripts.sweep_options [--only OPTION ...] [MODEL_TYPE ...]
"""

import argparse
import collections
import copy
import sys
import warnings

import torch
import torch.distributed as dist
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import shardwise as sw
from scripts.sweep_models import tiny
from tests.harness.oracle import assert_same, assert_same_part

OPTIONS = {
    "context": lambda: {"mesh": sw.mesh(context=dist.get_world_size())},
    "fused_loss": lambda: {"fused_loss": True},
    "expert_parallel": lambda: {"expert_parallel": dist.get_world_size()},
}


def step(model):
    """All ranks have the same batch, so their mean gradient is that of one process."""
    torch.manual_seed(0)
    tokens = torch.randint(3, 30, (2, 9))
    mask = torch.ones_like(tokens)
    mask[1, -2:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    loss = model.eval()(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    return loss.detach()


def check(original, plain, loss, option):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = sw.shard(copy.deepcopy(original), **OPTIONS[option]())
            own = step(model)
        except (ValueError, RuntimeError) as error:
            if "needs experts" in str(error):
                return "has no experts behind the interface", ""
            if option in str(error):
                return "refused", str(error)[:120]
            raise
    assert_same(own, loss, "the loss", rtol=1e-3, atol=1e-4)
    for (name, each), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        scale = 1 if theirs.grad is None or not theirs.numel() else max(theirs.grad.abs().max(), 1)
        assert_same_part(each.grad, theirs.grad, name, rtol=1e-3, atol=1e-4 * float(scale))
    mixing = {str(e.message).split(",")[0] for e in caught if "mix tokens" in str(e.message)}
    return "matches" + ", gathering in a block" * bool(mixing), "; ".join(sorted(mixing))


def outcomes(name, options):
    original, trains = tiny(name)
    try:
        original.zero_grad()
        loss = step(plain := copy.deepcopy(original)) if trains else None
    except Exception:
        loss = None
    for option in options:
        try:
            found = ("no tiny model", "") if loss is None else check(original, plain, loss, option)
        except Exception as error:
            found = "FAILED", f"{type(error).__name__}: {error}"[:300].replace("\n", " ")
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, found)
        yield option, next((each for each in every if each[0] == "FAILED"), found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--only", action="append", choices=OPTIONS)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sw.mesh()
    counts = collections.Counter()
    for name in given.names:
        for option, (outcome, detail) in outcomes(name, given.only or OPTIONS):
            counts[option, outcome] += 1
            if dist.get_rank() == 0:
                print(f"{name}, {option}: {outcome} {detail}", flush=True)
    if dist.get_rank() == 0:
        print(f"transformers {transformers.__version__}: {sorted(counts.items())}")
    sys.exit(any(outcome == "FAILED" for _, outcome in counts))


if __name__ == "__main__":
    main()
