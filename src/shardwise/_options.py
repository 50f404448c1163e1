"""Options and environment variables, checked once at the door."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import torch


@dataclass(frozen=True)
class Precision:
    """Separate dtypes for `shard(model, precision=...)`. `None` leaves that dtype as it is.

        shard(model, precision=Precision(torch.bfloat16, reduce_dtype=torch.bfloat16))

    Attributes:
        param_dtype: Weights are all-gathered and computed in this.
        reduce_dtype: Gradients are summed over ranks in this. The default is the dtype of the
            computation, and fp32 in place of fp16.
        output_dtype: The model's floating-point outputs are cast to this.
        buffer_dtype: Floating-point buffers are cast to this, once.
        cast_forward_inputs: By default the model's floating-point arguments arrive as given, and
            are cast where they meet a weight. `True` casts them to `param_dtype` on the way into
            each unit, as FSDP2 does, which also rounds labels and timesteps. `False` casts only
            the inputs of linear, convolutional and recurrent layers.
        gather_dtype: `torch.int8` sends matrices in 8 bits, with a scale for each block of a
            row. The model then computes with quantized weights, which changes its numbers.
        param_dtype_override_fn: Is given each parameter, and returns that parameter's own dtype to
            exempt it from `param_dtype`, or else `None`.
        master_weights: With a `param_dtype`, a bf16 or fp16 weight gets an fp32 shard when it first
            trains. `False` keeps every shard's dtype, in which small updates are rounded away.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    cast_forward_inputs: bool | None = None
    gather_dtype: torch.dtype | None = None
    # Not in `repr`, which ranks compare: a function's has its address.
    param_dtype_override_fn: Callable[[Any], torch.dtype | None] | None = field(
        default=None, kw_only=True, repr=False
    )
    master_weights: bool = field(default=True, kw_only=True)

    @property
    def has_master_weights(self) -> bool:
        return self.master_weights and self.param_dtype is not None

    @property
    def casts_late(self) -> bool:
        """Whether arguments are cast only where they meet a weight."""
        return self.cast_forward_inputs is None and self.param_dtype is not None

    def __post_init__(self) -> None:
        read_flag("precision: master_weights", self.master_weights)
        for name in ("param_dtype", "reduce_dtype", "output_dtype", "buffer_dtype"):
            value = getattr(self, name)
            if value is not None and value not in FLOAT_DTYPES:
                raise ValueError(
                    f"precision: {name}={value!r} is not a dtype to compute in. "
                    f"Use None or one of {', '.join(map(str, FLOAT_DTYPES))}."
                )
        if self.gather_dtype not in (None, torch.int8):
            raise ValueError(
                f"precision: gather_dtype={self.gather_dtype!r} is not supported. Use torch.int8, "
                "or None to gather in param_dtype."
            )
        if not (self.param_dtype_override_fn is None or callable(self.param_dtype_override_fn)):
            raise ValueError(
                f"precision: param_dtype_override_fn={self.param_dtype_override_fn!r:.80} is not "
                "a function. Pass one from a parameter to its own dtype or None."
            )


def read_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name}={value!r:.80} is not understood. Use True or False.")
    return value


HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
_NAMED = {
    "bf16": Precision(torch.bfloat16, torch.float32),
    "fp16": Precision(torch.float16, torch.float32),
}


def read_precision(value: Any) -> Precision:
    """A name, or any object with `Precision`'s attributes, such as torch's own policies."""
    if value is None:
        return Precision()
    if isinstance(value, str) and value.lower() in _NAMED:
        return _NAMED[value.lower()]
    if hasattr(value, "param_dtype"):
        names = [each.name for each in fields(Precision) if hasattr(value, each.name)]
        return Precision(**{name: getattr(value, name) for name in names})
    raise ValueError(
        f"Unknown precision {value!r}. Use None (the model's own dtypes), 'bf16', 'fp16', "
        "or shardwise.Precision(param_dtype=..., reduce_dtype=...)."
    )


def is_packed(parameter: torch.Tensor) -> bool:
    """Whether it holds bitsandbytes' 4-bit codes, whose dtype may be a float's in name only."""
    return getattr(parameter, "quant_storage", None) is not None


def is_exempt(parameter: torch.Tensor, name: str, precision: Precision) -> bool:
    """Whether a parameter is packed, or `param_dtype_override_fn` keeps it in its own dtype."""
    if is_packed(parameter):
        return True
    override = precision.param_dtype_override_fn
    chosen = None if override is None else override(parameter)
    if chosen is None or chosen is precision.param_dtype:
        return False
    if chosen is not parameter.dtype:
        raise ValueError(
            f"param_dtype_override_fn returned {chosen!r:.80} for {name}. Return None, param_dtype "
            f"({precision.param_dtype}), or the parameter's own dtype ({parameter.dtype})."
        )
    return True


def computed_in(stored: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Integers and 8-bit floats keep their dtype."""
    return wanted if wanted and stored.is_floating_point and stored.itemsize > 1 else stored


def divisors(number: int) -> str:
    """As text, for an error message."""
    *first, last = (str(each) for each in range(1, number + 1) if number % each == 0)
    return f"{', '.join(first)} or {last}" if first else last


def read_reshard(value: Any, ranks: int) -> int:
    """How many of the `ranks` that shard a unit share it after its forward. 0: no reshard."""
    if isinstance(value, bool):
        return ranks if value else 0
    if type(value) is not int or value < 1 or ranks % value:
        raise ValueError(
            f"reshard_after_forward={value!r} is not supported. Use True (gather again in "
            "backward), False (keep gathered weights until backward), or a number of ranks to "
            f"reshard to that divides the {ranks} that shard: {divisors(ranks)}."
        )
    return value if value > 1 else 0


def read_expert_parallel(value: Any, ranks: int) -> int:
    if type(value) is not int or value < 1 or ranks % value:
        raise ValueError(
            f"expert_parallel={value!r:.80} does not divide the {ranks} ranks that shard. Use "
            f"{divisors(ranks)}."
        )
    return value


def read_recompute(value: Any) -> float:
    """The fraction of the blocks to recompute."""
    if isinstance(value, str) and value == "offload":
        return 1.0
    if not isinstance(value, (bool, int, float)) or not 0 <= value <= 1:
        raise ValueError(
            f"recompute={value!r:.80} is not understood. Use True, False, or the fraction of the "
            'blocks to recompute, from 0 to 1. "offload" also keeps their inputs in host memory.'
        )
    return float(value)


def read_compile(value: Any) -> dict[str, Any] | None:
    if isinstance(value, bool):
        return {} if value else None
    if not isinstance(value, dict):
        raise ValueError(
            f"compile={value!r:.80} is not understood. Use True, False, or a dict of "
            'torch.compile\'s arguments, such as {"fullgraph": True}.'
        )
    try:
        torch.compile(lambda: None, **value)
    except Exception as error:
        raise ValueError(f"compile={value!r:.200} is refused by torch.compile: {error}") from error
    return dict(value)


def _number(name: str, meaning: str, least: float) -> float | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value < math.inf:
        raise ValueError(f"{name}={text!r} is not valid. Set it to {meaning}, or unset it.")
    return value


def timeout_seconds() -> float | None:
    return _number("SHARDWISE_TIMEOUT", "a positive number of seconds, such as 600", 1e-3)


def pack_below() -> int:
    """Bytes for each rank under which a collective of its own costs a weight more than a copy."""
    value = _number("SHARDWISE_PACK_BELOW", "a number of bytes, such as 131072", 0)
    return 128 * 1024 if value is None else int(value)


def transport_name() -> str | None:
    return os.environ.get("SHARDWISE_TRANSPORT", "").strip().lower() or None


def generate_memory() -> int | None:
    """The most bytes of unsharded weights that `generate` may keep."""
    value = _number("SHARDWISE_GENERATE_MEMORY", "a number of bytes, such as 8e9, or to 0", 0)
    return None if value is None else int(value)
