"""`from_pretrained`."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _options, _private
from shardwise._api.shard import shard_over
from shardwise._checkpoint import hf_configs, hf_loading, hf_private, hub
from shardwise._checkpoint.export import read_dtype
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._checkpoint.hf_configs import Published
from shardwise._checkpoint.paths import read_path
from shardwise._checkpoint.streaming import SharedFolder
from shardwise._comm.mesh import ParallelMesh
from shardwise._files import deferred, stored
from shardwise._files.deferred import Deferred
from shardwise._files.stored import InMemoryTensor, Stored
from shardwise._setup import reading, world
from shardwise._setup.mesh_roles import UserMesh
from shardwise._spec.inventory import Entry
from shardwise._spec.plan import ShardingPlan
from shardwise._weights.unit import weight_of

_PHASE = "from_pretrained()"
_SHARD_OPTIONS = (
    *("units", "precision", "reshard_after_forward", "init", "ignore"),
    *("tensor_plan", "recompute", "offload", "compile"),
)
_FLAGS = ("trust_remote_code", "ignore_mismatched_sizes")


def from_pretrained(
    path: str | os.PathLike[str],
    model_class: Any = None,
    dtype: torch.dtype | str = "auto",
    **options: Any,
) -> Any:
    """Load a transformers model, sharded. Every rank calls this, and reads only its own parts.

        model = shardwise.from_pretrained("HuggingFaceTB/SmolLM2-135M", precision="bf16")

    The weights and buffers are those that transformers' `from_pretrained` gives, and as there,
    the model is in evaluation mode. Ranks that lack the files are sent their parts by the first.

    Args:
        path: A folder, or a name on the Hugging Face hub.
        model_class: An `Auto` class or a concrete one. The default is what the config names.
        dtype: Of the shards. "auto" keeps the model's. With `precision` it keeps each weight's
            dtype in the files, until the weight trains and gets an fp32 shard.
        **options: Those of `shard`, where `ignore` takes names and `init` sets new modules. Also
            transformers' own, such as `revision`, `attn_implementation` or `num_labels`.
    """
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise ImportError(f"{_PHASE} needs transformers. Install shardwise[hf].") from None
    mesh = world.read_mesh(options.pop("mesh", None), None)
    group = CheckpointGroup(UserMesh(mesh).runtime(), _PHASE)
    sharding, fetching, loading = (
        {key: options.pop(key) for key in keys if key in options}
        for keys in (_SHARD_OPTIONS, hub.OPTIONS, hf_configs.LOADING_OPTIONS)
    )
    if "torch_dtype" in options and dtype == "auto":  # Transformers' older name.
        dtype = options.pop("torch_dtype") or dtype
    trusts, reshapes = (options.pop(key, False) for key in _FLAGS)
    with group.together():
        own = read_path(path, _PHASE)
        computed = _options.read_precision(sharding.get("precision")).param_dtype
        wanted = read_dtype(None if dtype == "auto" else dtype)
        if model_class is not None and not hf_private.is_model_class(model_class):
            raise ValueError(
                f"model_class={model_class!r:.80} is not a class of transformers. "
                "Pass one such as AutoModelForCausalLM, or None."
            )

    folder = _find(group, os.fspath(path), own, fetching)
    code = {"pretrained_model_name_or_path": os.fspath(path), **fetching} if trusts else None
    with hf_private.quiet(reports=group.is_first):
        shared = SharedFolder(
            group,
            lambda: (folder, None),
            lambda _: folder,
            lambda found, _: hf_configs.read_folder(found, model_class, options, code),
        )
    with contextlib.closing(shared):
        with shared.reading(), hf_private.quiet(reports=group.is_first):
            # The config names one dtype, which would round files that have both 16 and 32 bits.
            loading["dtype"] = wanted or (torch.float32 if computed else "auto")
            model = _build(shared.found, loading, reshapes=reshapes)
            model.name_or_path = model.config.name_or_path = os.fspath(path)
            _initialise_new(model, sharding.pop("init", None))
            ignored = _read_ignored(model, sharding.pop("ignore", ()))
            as_saved = _kept_as_saved(model, computed) if computed and not wanted else set()
            origins = _to_meta(model, ignored, as_saved)
        read = functools.partial(_read_parts, shared, origins)
        shard_over(mesh, model, ignore=_named(model, ignored), read=read, **sharding)

    exempt_fp32_modules(model)
    if as_saved:
        model.config.dtype = model.dtype
    return model


def exempt_fp32_modules(model: nn.Module) -> None:
    """What a sharded transformers model keeps in fp32 is not cast to the compute dtype."""
    from transformers import PreTrainedModel

    for inner in (each for each in model.modules() if isinstance(each, PreTrainedModel)):
        for name, parameter in inner.named_parameters(remove_duplicate=False):
            if (weight := weight_of(parameter)) is not None:
                kept = hf_private.kept_in_fp32(inner, weight.unit.precision.param_dtype)
                if kept and re.search(kept, name):
                    weight.keep_dtype()


def _kept_as_saved(model: nn.Module, computed: torch.dtype) -> set[int]:
    """The ids of the parameters that the model casts anyway, and so need not be fp32 at rest."""
    kept = hf_private.kept_in_fp32(model, computed)
    wide = [each for name, each in model.named_parameters() if kept and re.search(kept, name)]
    norms = (each for each in model.modules() if isinstance(each, _private.RunningStatsNorm))
    wide += [each for norm in norms for each in norm.parameters()]
    return set(map(id, model.parameters())) - set(map(id, wide))


def _saved_dtype(tensor: Deferred) -> torch.dtype:
    """The 16-bit dtype that its values have in the files, or else its own."""
    first, *others = {each.dtype for each in deferred.origins_of(tensor.stored)}
    is_half = not others and first in _options.HALF_DTYPES and tensor.is_floating_point()
    return first if is_half else tensor.dtype


def _find(group: CheckpointGroup, name: str, own: Path, options: dict[str, Any]) -> Path:
    """The folder on this host, which need not exist. The first rank says what the name means."""
    if group.share(own.is_dir()):
        return own / (options.get("subfolder") or "")
    with group.together():
        if group.is_first and own.exists():
            raise NotADirectoryError(f"{own} is a file. Pass the folder that has config.json.")
        if group.is_first and not hub.NAME.fullmatch(name):
            raise FileNotFoundError(f"There is no folder {own}. Check the path.")
    return hub.download(group, group.share(name), options) or own


def _build(found: Published, options: dict[str, Any], *, reshapes: bool) -> Any:
    kind, label = found.kind, found.source.label
    model, report = hf_loading.build(
        kind,
        found.config,
        found.source.weights(),
        label,
        generation_config=found.generation,
        **options,
    )
    if type(getattr(model, "generation_config", None)) is type(found.generation):
        model.generation_config = found.generation  # A copy would count as edited, and be checked.
    if not reshapes:
        cure = "To start it from random values, pass ignore_mismatched_sizes=True."
        hf_loading.check_shapes(report, label, cure)
    hf_loading.check_complete(model, report, label, is_own_class=found.is_own_class)
    return model


def _initialise_new(model: nn.Module, init: Any) -> None:
    if init is None:
        return
    owners = [module for module in model.modules() if any(True for _ in module.parameters(False))]
    new = [m for m in owners if not any(isinstance(p, Deferred) for p in m.parameters(False))]
    if not new or not callable(init):
        raise ValueError(
            "init= takes a function for the modules that the files lack, such as a new head. "
            f"It is {init!r:.60}, and the model has {len(new)} such modules."
        )
    with torch.no_grad():
        for module in new:
            init(module)


def _read_ignored(model: nn.Module, given: Any) -> list[str]:
    names = list(given) if isinstance(given, (list, tuple, set)) else [given]
    known = {name for name, _ in (*model.named_modules(), *model.named_parameters())}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(
                f"ignore: {name!r:.80} is not the name of a module or a parameter of the model. "
                f"Its top modules are {', '.join(name for name, _ in model.named_children())}."
            )
    return names


def _named(model: nn.Module, names: list[str]) -> list[Any]:
    return [functools.reduce(getattr, name.split("."), model) for name in names]


def _to_meta(model: nn.Module, ignored: list[str], as_saved: set[int]) -> dict[int, Stored]:
    """Put a meta tensor in each deferred one's place, and return their origins by id."""
    read_now: set[int] = set()
    for each in _named(model, ignored):
        own = [each] if isinstance(each, Tensor) else each.state_dict(keep_vars=True).values()
        read_now.update(map(id, own))
    origins: dict[int, Stored] = {}

    def in_place_of(old: Deferred) -> Tensor:
        if id(old) in read_now or isinstance(old.stored, InMemoryTensor):
            new = old.stored.get()
        else:
            dtype = _saved_dtype(old) if id(old) in as_saved else old.dtype
            new = torch.empty(old.shape, dtype=dtype, device="meta")
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        hf_private.mark_as_loaded(new)
        is_same = new.dtype == old.dtype
        origins[id(new)] = old.stored if is_same else deferred.Cast(old.stored, new.dtype)
        return new

    hf_loading.replace_deferred(model, in_place_of)
    return origins


def _read_parts(
    shared: SharedFolder[Published],
    origins: dict[int, Stored],
    entries: list[Entry],
    plan: ShardingPlan,
    mesh: ParallelMesh,
) -> dict[Entry, Tensor]:
    from transformers.utils.logging import tqdm

    comm = mesh.comm
    with shared.reading(), _private.hidden():
        for entry in entries:
            if id(entry.tensor) not in origins:
                raise ValueError(f"transformers leaves {entry.name} without values.")
        reads = reading.reads_for({each: origins[id(each.tensor)] for each in entries}, plan, mesh)
        values = {entry: read.out for entry, read in reads.items() if read.out is not None}
        total = sum(each.nbytes for each in values.values())
        looks = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "disable": comm.rank > 0}
        with tqdm(total=total, desc="Loading shards", **looks) as bar:
            stored.run(list(reads.values()), shared.folder.threads, bar.update)
    return values
