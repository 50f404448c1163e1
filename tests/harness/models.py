"""Small models that many tests share. They take inputs of shape [n, 6]."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 11)
        self.down = nn.Linear(11, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """A root unit with a stem and a head, and one unit for each block."""

    def __init__(self, depth=4, block=Block):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(6, 5)

    def forward(self, x, order=None):
        x = self.stem(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return self.head(x)


def net_with(forward, setup=None, depth=4):
    """A `Net` with another forward, and whatever `setup` adds to it."""

    class Custom(Net):
        def __init__(self):
            super().__init__(depth)
            if setup is not None:
                setup(self)

    Custom.forward = forward
    return Custom


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 4}
    return LlamaForCausalLM(LlamaConfig(**{"num_attention_heads": 2, **sizes, **changes}))


def language_step(model, rank, step):
    tokens = torch.randint(3, 50, (2, 7))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss


def unit_names(model):
    return [unit.name for unit in model._shardwise.units]


def runtime_of(model):
    return model._shardwise.runtime
