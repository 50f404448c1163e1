"""`from_pretrained`."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _options, _private
from shardwise._api.shard import shard_over
from shardwise._checkpoint import (
    diffusers_loading,
    diffusers_private,
    hf_configs,
    hf_loading,
    hf_options,
    hf_private,
    hf_quantized,
    hf_saving,
    hub,
)
from shardwise._checkpoint.export import read_dtype
from shardwise._checkpoint.group import CheckpointGroup
from shardwise._checkpoint.hf_configs import Published
from shardwise._checkpoint.hf_options import HfOptions
from shardwise._checkpoint.paths import refuse_url
from shardwise._checkpoint.streaming import SharedFolder
from shardwise._comm.mesh import ParallelMesh
from shardwise._files import deferred, storage, stored
from shardwise._files.deferred import Deferred
from shardwise._files.storage import Location, read_path
from shardwise._files.stored import InMemoryTensor, Stored
from shardwise._files.urls import Url
from shardwise._quantized import files as quantized_files
from shardwise._quantized.modules import TAGS
from shardwise._setup import reading, world
from shardwise._setup.mesh_roles import UserMesh
from shardwise._spec.inventory import Entry
from shardwise._spec.plan import ShardingPlan
from shardwise._weights.unit import weight_of

_PHASE = "from_pretrained()"
_SHARD_OPTIONS = (
    *("units", "precision", "reshard_after_forward", "init", "ignore"),
    *("tensor_plan", "recompute", "offload", "compile", "fused_loss", "expert_parallel"),
)
_CUSTOM_GENERATE = "custom_generate/generate.py"


def from_pretrained(
    path: str | os.PathLike[str],
    model_class: Any = None,
    dtype: torch.dtype | str = "auto",
    **options: Any,
) -> Any:
    """Load a transformers or diffusers model, sharded. Every rank calls this, and reads its parts.

        model = shardwise.from_pretrained("HuggingFaceTB/SmolLM2-135M", precision="bf16")
        model = shardwise.from_pretrained("facebook/DiT-XL-2-256", subfolder="transformer")

    The weights and buffers are those that the library's `from_pretrained` gives, and as there,
    the model is in evaluation mode. Ranks that lack the files are sent their parts by the first.

    Args:
        path: A folder, its URL, or a name on the Hugging Face hub.
        model_class: An `Auto` class or a concrete one. The default is what the config names.
        dtype: Of the shards. "auto" is the library's choice. With `precision` it keeps each
            weight's dtype in the files, until the weight trains and gets an fp32 shard.
        **options: Those of `shard`, where `ignore` takes names and `init` sets new modules. Also
            the library's own, such as `revision`, `num_labels` or `quantization_config`. With
            that, `quantize_experts=True` also quantizes stacked experts.
    """
    try:
        import transformers  # noqa: F401
    except ImportError:
        raise ImportError(f"{_PHASE} needs transformers. Install shardwise[hf].") from None
    mesh = world.read_mesh(options.pop("mesh", None), None)
    group = CheckpointGroup(UserMesh(mesh).runtime(), _PHASE)
    sharding = {key: options.pop(key) for key in _SHARD_OPTIONS if key in options}
    if (older := options.pop("torch_dtype", None)) and dtype in ("auto", None):
        dtype = older
    with group.together():
        own = read_path(path, _PHASE)
        name = str(own) if storage.is_url(path) else os.fspath(path)
        computed = _options.read_precision(sharding.get("precision")).param_dtype
        wanted = read_dtype(None if dtype == "auto" else dtype)
        asked = _with_config_read(hf_options.read(model_class, options))
        if asked.trust_remote_code and isinstance(own, Url):
            raise ValueError(
                f"transformers cannot import a model's code from {own}. Import the class "
                "yourself, and pass it as model_class, without trust_remote_code."
            )

    folder, repository = _find(group, name, own, asked)
    code = None
    if asked.trust_remote_code:
        code = {"pretrained_model_name_or_path": name, "code_revision": asked.code_revision}
        code |= repository.options if repository else asked.fetching
    with hf_private.quiet(reports=group.is_first):
        shared = SharedFolder(
            group,
            lambda: (folder, None),
            lambda _: folder,
            lambda found, _: hf_configs.read_folder(found, asked, code),
        )
    with contextlib.closing(shared):
        with shared.reading(), hf_private.quiet(reports=group.is_first):
            found, init = shared.found, sharding.pop("init", None)
            if diffusers_loading.is_model_class(found.kind):
                with hf_loading.on_the_host(), diffusers_private.quiet(reports=group.is_first):
                    model, report = _build_diffusers(found, asked, wanted, init)
                diffusers_private.set_origin(model, name)
            else:
                # The config names one dtype, which would round files that have 16 and 32 bits.
                loaded = wanted or (torch.float32 if computed else "auto")
                model, report = _build_transformers(found, asked, loaded, init)
                if (quantizer := vars(model).get("hf_quantizer")) is not None:
                    _quantize(model, quantizer, asked, as_saved=bool(computed and not wanted))
                model.name_or_path = model.config.name_or_path = name
            ignored = _read_ignored(model, sharding.pop("ignore", ()))
            as_saved = _kept_as_saved(model, computed) if computed and not wanted else set()
            origins = _to_meta(model, ignored, as_saved)
        if code and asked.generation_config is None and hasattr(model, "load_custom_generate"):
            _load_custom_generate(group, model, own, repository, code)
        read = functools.partial(_read_parts, shared, origins)
        shard_over(mesh, model, ignore=_named(model, ignored), read=read, **sharding)

    exempt_fp32_modules(model)
    if as_saved and hf_saving.is_transformers(model):
        model.config.dtype = model.dtype
    return (model, report) if asked.output_loading_info else model


def exempt_fp32_modules(model: nn.Module) -> None:
    """What a sharded model's library keeps in fp32 is not cast to the compute dtype."""
    for inner in model.modules():
        if hf_saving.is_transformers(inner) or hf_saving.is_diffusers(inner):
            for name, parameter in inner.named_parameters(remove_duplicate=False):
                weight = weight_of(parameter)
                if weight and hf_saving.kept_in_fp32(
                    inner, weight.unit.precision.param_dtype, [name]
                ):
                    weight.keep_dtype()


def _kept_as_saved(model: nn.Module, computed: torch.dtype) -> set[int]:
    """The ids of the parameters that the model casts anyway, and so need not be fp32 at rest."""
    parameters = dict(model.named_parameters())
    wide = [parameters[name] for name in hf_saving.kept_in_fp32(model, computed, parameters)]
    norms = (each for each in model.modules() if isinstance(each, _private.RunningStatsNorm))
    wide += [each for norm in norms for each in norm.parameters()]
    return set(map(id, parameters.values())) - set(map(id, wide))


def _saved_dtype(tensor: Deferred) -> torch.dtype:
    """The 16-bit dtype that its values have in the files, or else its own."""
    first, *others = {each.dtype for each in deferred.origins_of(tensor.stored)}
    is_half = not others and first in _options.HALF_DTYPES and tensor.is_floating_point()
    return first if is_half else tensor.dtype


def _with_config_read(asked: HfOptions) -> HfOptions:
    """If `config` is a path or a name on the hub, replace it with what is there."""
    if not isinstance(asked.config, (str, os.PathLike)):
        return asked
    refuse_url(asked.config, "config=", "Pass the config itself.")
    where = {"pretrained_model_name_or_path": os.fspath(asked.config), **asked.fetching}
    config, rest = hf_configs.read_config(
        where, asked.kind, asked.settings, trusts=asked.trust_remote_code
    )
    return dataclasses.replace(asked, config=config, settings=rest)


def _find(
    group: CheckpointGroup, name: str, own: Location, asked: HfOptions
) -> tuple[Location, hub.Repository | None]:
    """The folder on this host, which need not exist. The first rank says what the name means."""
    with group.together():
        is_folder = group.is_first and own.is_dir()
    if group.share(is_folder):
        return own / (asked.fetching.get("subfolder") or ""), None
    with group.together():
        if group.is_first and own.exists():
            raise NotADirectoryError(f"{own} is a file. Pass the folder that has config.json.")
        if group.is_first and not hub.NAME.fullmatch(name):
            raise FileNotFoundError(f"There is no folder {own}. Check the path.")
    pinned, folder = hub.download(
        group,
        hub.Repository(group.share(name), asked.fetching),
        functools.partial(hf_configs.files_for, asked),
        needs_config=asked.config is None,
    )
    return folder or own, pinned


def _check_report(report: dict[str, Any], found: Published, asked: HfOptions) -> None:
    hf_loading.check_nothing_lost(report, found.source)
    if not asked.ignore_mismatched_sizes:
        cure = "To start it from random values, pass ignore_mismatched_sizes=True."
        hf_loading.check_shapes(report, found.source.label, cure)


def _build_diffusers(found: Published, asked: HfOptions, dtype: Any, init: Any) -> Any:
    source = found.source
    model, report = diffusers_loading.build(found.kind, found.config, source, dtype, found.keywords)
    _check_report(report, found, asked)
    diffusers_loading.initialise_new(model, report, source.label, init)
    return model, report


def _build_transformers(found: Published, asked: HfOptions, dtype: Any, init: Any) -> Any:
    source = found.source
    options = {"dtype": dtype, "generation_config": found.generation, **found.keywords}
    config, quantizer = hf_quantized.take_quantizer(found.config, asked.quantization_config)
    if asked.quantize_experts and quantizer is None:
        raise ValueError("quantize_experts=True needs a quantization_config. Pass one.")
    is_saved = quantizer is not None and quantizer.pre_quantized
    tensors = quantized_files.as_matrices(source.weights()) if is_saved else source.weights()
    model, report = hf_loading.build(found.kind, config, tensors, source, **options)
    if is_saved:
        hf_quantized.refuse_transposed(model)
    copied = getattr(model, "generation_config", None)
    is_from_files = asked.generation_config is None and type(copied) is type(found.generation)
    if is_from_files and copied == found.generation:
        model.generation_config = found.generation  # A copy would count as edited, and be checked.
    _check_report(report, found, asked)
    hf_loading.check_complete(model, report, source.label, is_own_class=found.is_own_class)
    _initialise_new(model, init)
    if quantizer is not None:
        hf_quantized.with_layers(model, quantizer)
    return model, report


def _quantize(model: nn.Module, quantizer: Any, asked: HfOptions, *, as_saved: bool) -> None:
    def dtype_of(weight: Tensor) -> torch.dtype:
        return _saved_dtype(weight) if as_saved and isinstance(weight, Deferred) else weight.dtype

    with hf_loading.on_the_host():
        hf_quantized.quantize_later(
            model,
            quantizer.quantization_config,
            lambda packed: nn.Parameter(Deferred(packed), requires_grad=False),
            dtype_of,
            experts=asked.quantize_experts,
        )


def _load_custom_generate(
    group: CheckpointGroup,
    model: Any,
    own: Location,
    repository: hub.Repository | None,
    code: dict[str, Any],
) -> None:
    """The first rank says whether there is one, so that no rank goes on without it."""

    def exists() -> bool:
        if repository is None:
            return (own / _CUSTOM_GENERATE).is_file()
        return group.is_first and bool(repository.but(subfolder=None).fetch(_CUSTOM_GENERATE))

    if group.share(group.patiently(exists)):
        with group.together():
            generate = model.load_custom_generate(**code, trust_remote_code=True)
        model.generate = functools.partial(generate, model=model)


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
        vars(new).update({key: vars(old)[key] for key in TAGS if key in vars(old)})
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
                raise ValueError(f"Loading leaves {entry.name} without values.")
        reads = reading.reads_for({each: origins[id(each.tensor)] for each in entries}, plan, mesh)
        values = {entry: read.out for entry, read in reads.items() if read.out is not None}
        total = sum(each.nbytes for each in values.values())
        looks = {"unit": "B", "unit_scale": True, "unit_divisor": 1024, "disable": comm.rank > 0}
        with tqdm(total=total, desc="Loading shards", **looks) as bar:
            stored.run(list(reads.values()), shared.folder.threads, bar.update)
    return values
