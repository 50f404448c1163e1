"""`shardwise plan`: predict a job's memory and traffic from the model's config."""

import argparse
import contextlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from shardwise._checkpoint.export import read_dtype
from shardwise._checkpoint.paths import refuse_url
from shardwise._cli import adapters, models
from shardwise._files.urls import without_credentials
from shardwise._options import Precision, read_precision
from shardwise._planner import page, report
from shardwise._planner.choice import AXES, MAX_RANKS, read_size
from shardwise._planner.clusters import PRESETS, SPEEDS
from shardwise._planner.plan import MAX_MICROBATCHES, Plan, plan
from shardwise._planner.trace import BadInputsError

MAX_TOKENS = 1 << 24
"""The limit on the tokens in one microbatch."""
MAX_LORA_RANK = 1 << 16


def checked(read: Any) -> Any:
    def parse(text: str) -> Any:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _count(most: int) -> Any:
    def read(text: str) -> int:
        """Parse a count such as "1,024", or "8k" for 8,192."""
        found = re.fullmatch(
            r"(\d{1,3}(?:,\d{3})+|\d{1,18})(k?)", text.strip().lower().replace("_", "")
        )
        value = int(found[1].replace(",", "")) * (1024 if found[2] else 1) if found else 0
        if not 0 < value <= most:
            raise ValueError(f"{text!r:.40} is impossible. Use a whole number from 1 to {most:,}.")
        return value

    return checked(read)


def _flag_or(number: Any, meaning: str) -> Any:
    words = {"true": True, "yes": True, "false": False, "no": False}

    def read(text: str) -> Any:
        with contextlib.suppress(ValueError):
            return words[text.lower()] if text.lower() in words else number(text)
        raise ValueError(f"{text!r:.40} is not understood. Use true, false, or {meaning}.")

    return checked(read)


def _fraction(text: str) -> float | str:
    return "offload" if text.lower() == "offload" else float(text)


def _precision(text: str) -> str | None:
    dtype = None if text.lower() in ("no", "none") else read_dtype(text)
    if dtype == torch.float64:
        raise ValueError("Use bf16, fp16 or fp32.")
    names = {None: None, torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
    return names[dtype]


def _units(text: str) -> Any:
    size = r"(\d+(?:\.\d*)?(?:e\d+)?)\s*([kmb]?)"
    if found := re.fullmatch(size, re.sub("[,_]", "", text.strip().lower())):
        return round(min(float(found[1]), 1e18) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}[found[2]])
    return "auto" if text.lower() == "auto" else re.findall(r"[^\s,]+", text) or [text]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, ranks, tokens = parser.add_argument, _count(MAX_RANKS), _count(MAX_TOKENS)
    add("model", metavar="MODEL", help="a hub name, a folder with a config.json, or that file")
    add("--ranks", type=ranks, required=True)
    add("--batch", type=tokens, default=1, help="rows in a rank's microbatch; default: 1")
    lengths = f"up to {models.SEQUENCE}, or {models.LATENTS} latent ones"
    add("--sequence", type=tokens, help=f"tokens in a row; default: {lengths}")
    add("--text-tokens", type=tokens, help=f"of a diffusion model's prompt; default: {models.TEXT}")
    add("--microbatches", type=_count(MAX_MICROBATCHES), default=1, help="accumulated for a step")
    add("--device", type=str.lower, choices=("cpu", "cuda"), help="default: this machine's")
    add("--fit", type=checked(read_size), metavar="SIZE", help="search for settings, as for 80GB")
    add("--longest", action="store_true", help="with --fit: find the longest sequence that fits")
    add("--html", type=Path, metavar="FILE", help="also write a page with a chart")

    add = parser.add_argument_group("as in shardwise.shard").add_argument
    add("--precision", type=checked(_precision), help="bf16, fp16 or fp32; default: --dtype")
    add("--reduce-dtype", type=checked(read_dtype), help="for the sum of gradients")
    add("--dtype", type=checked(read_dtype), default=torch.float32, help="of shards; default: fp32")
    add("--units", type=checked(_units), default="auto", help="auto, classes, or a size: 100M")
    add("--replicate", type=ranks, help="size of the mesh's replicate axis")
    add("--shard", type=ranks, help="size of the shard axis; default: the ranks that are left")
    add("--tensor", type=ranks, help="size of the tensor axis, with the model's own plan")
    add("--context", type=ranks, help="size of the context axis, which splits the sequence")
    optional: dict[str, Any] = {"nargs": "?", "const": True}
    reshard = _flag_or(int, "a number of ranks")
    recompute = _flag_or(_fraction, 'a fraction, or "offload"')
    add("--reshard-after-forward", type=reshard, default=True, metavar="false|N", **optional)
    add("--recompute", type=recompute, default=False, metavar="FRACTION|offload", **optional)
    add("--offload", action="store_true")
    add("--fused-loss", action="store_true")
    add("--expert-parallel", type=ranks, default=1, metavar="N", help="ranks that divide experts")

    add = parser.add_argument_group("LoRA and QLoRA").add_argument
    targets = checked(adapters.read_targets)
    add("--lora", type=_count(MAX_LORA_RANK), metavar="RANK", help="train only adapters")
    add("--lora-targets", type=targets, metavar="NAMES", help="q_proj,v_proj; default: all-linear")
    add("--quantize", type=str.lower, choices=("nf4", "fp4"), help="store the base in 4 bits")
    add("--no-double-quant", action="store_true", help="keep the scales in fp32")
    add("--quantize-experts", action="store_true", help="as in shardwise.from_pretrained")

    add = parser.add_argument_group("for the time estimate; rates are for one rank").add_argument
    add("--cluster", type=str.lower, choices=PRESETS, help="default: h100, or cpu")
    for name in SPEEDS:
        add(f"--{name.replace('_', '-')}", type=float, metavar="N")

    add = parser.add_argument_group("finding the config").add_argument
    add("--subfolder", help="default: the top, or else a pipeline's transformer or unet")
    add("--revision", help="on the hub")
    add("--trust-remote-code", action="store_true", help="run the code that the config names")


def _options(given: argparse.Namespace) -> dict[str, Any]:
    precision = given.precision
    if precision == "fp32":
        precision = None if given.dtype == torch.float32 else Precision(torch.float32)
    if given.reduce_dtype is not None:
        precision = Precision(read_precision(precision).param_dtype, given.reduce_dtype)
    mesh = {axis: size for axis in AXES if (size := vars(given)[axis])}
    speeds = {name: speed for name in SPEEDS if (speed := vars(given)[name]) is not None}
    same = ("ranks", "microbatches", "device", "units", "reshard_after_forward", "recompute")
    return {
        **{name: vars(given)[name] for name in (*same, "offload", "fused_loss", "longest")},
        "expert_parallel": given.expert_parallel,
        "fit": given.fit and f"{given.fit}B",
        "precision": precision,
        "mesh": mesh or None,
        "tensor_plan": "auto" if mesh.get("tensor", 1) > 1 else None,
        "cluster": {"preset": given.cluster, **speeds},
    }


def _planned(example: models.Example, options: dict[str, Any]) -> tuple[Plan, Any, str | None]:
    """Return the plan, the inputs that were used, and why the model refused them, if it did."""
    problems = []
    for inputs in example.inputs:
        try:
            return plan(example.model, inputs=inputs, **options), inputs, None
        except BadInputsError as error:
            problems.append(str(error).rstrip("."))
    if options["longest"] or options["fused_loss"] or "context" in (options["mesh"] or ()):
        raise ValueError(f"{problems[0]}.")
    if example.too_long:
        raise ValueError(f"{example.too_long} {problems[0]}.")
    problem = (
        f"{problems[0]}. Activations and the time are left out, so the real peak is higher. "
        "shardwise.plan(model, inputs=...) takes your own."
    )
    return plan(example.model, **options), example.inputs[0], problem


def _shapes(inputs: dict[str, Any]) -> str:
    tensors = {k: v for k, v in inputs.items() if isinstance(v, torch.Tensor) and v.dim() > 1}
    return ", ".join(f"{name} {list(each.shape)}" for name, each in tensors.items()) or "nothing"


def run(given: argparse.Namespace) -> int:
    if given.batch * max(given.sequence or models.SEQUENCE, given.text_tokens or 0) > MAX_TOKENS:
        raise ValueError(f"--batch times --sequence is more than the limit of {MAX_TOKENS:,}.")
    adapters.check(given)
    html = given.html and given.html.expanduser()
    if html and (html.is_dir() or not html.parent.is_dir()):
        raise ValueError(f"--html {html} cannot be written. Name a file in a folder that exists.")
    path = models.find_config(given.model, given.subfolder, given.revision)
    if given.trust_remote_code:
        refuse_url(given.model, "--trust-remote-code")
    is_local = Path(given.model).expanduser().exists()
    code = {"pretrained_model_name_or_path": str(path.parent) if is_local else given.model}
    code |= {"revision": given.revision} if given.revision else {}
    shape = models.Shape(given.batch, given.sequence, given.text_tokens)
    example = models.example_of(path, shape, given.dtype, code if given.trust_remote_code else None)
    example = adapters.adapted(example, given)
    found, inputs, problem = _planned(example, _options(given))
    facts = found.to_dict()
    facts["model"] = f"{without_credentials(given.model)} ({facts['model']})"
    facts["left_out"] = problem or facts["left_out"]
    facts["assumptions"] += [*example.assumptions, f"on each rank, {_shapes(inputs)}"]
    if html:
        html.write_text(page.page_of(facts, found._step), encoding="utf-8", errors="replace")
    print(json.dumps({"ok": True, **facts}) if given.json else report.text_of(facts))
    return 0
