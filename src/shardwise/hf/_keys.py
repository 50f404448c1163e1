"""Parsing the keys of Accelerate's and Trainer's FSDP configs, in all their spellings.

Each key is parsed into *facts*, such as {"reshard": False}. Different keys can set the same fact,
as `sharding_strategy: SHARD_GRAD_OP` and `reshard_after_forward: false` do. That is how
contradictions between keys, files and arguments are found.
"""

import difflib
import enum
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Facts = dict[str, Any]


@dataclass(frozen=True)
class ParsedKey:
    """One parsed key of a config."""

    key: str
    facts: Facts
    quote: str
    """The key and value as the user wrote them, and where, for error messages."""


def _normalized(value: Any) -> str:
    is_named = isinstance(value, enum.Enum) and not isinstance(value, str)
    text = value.name if is_named else str(getattr(value, "value", value))
    return re.sub(r"[\s-]+", "_", text.strip()).rpartition(".")[2].strip("_").upper()


def _flag(value: Any) -> bool:
    for answer, words in ((True, "TRUE YES ON Y T 1"), (False, "FALSE NO OFF N F 0")):
        if _normalized(value) in words.split() and "." not in str(value):
            return answer
    raise ValueError("Use true or false")


def _count(value: Any) -> int:
    text = str(value).strip()
    try:
        number = float(text.replace(",", "") if re.fullmatch(r"\d+(,\d{3})+", text) else text)
    except ValueError:
        number = -1
    if not 0 <= number < 2**63 or number % 1:
        raise ValueError("Use a whole number")
    return int(number)


def _size(value: Any) -> int:
    if not _count(value):
        raise ValueError("Use a number of ranks, at least 1")
    return _count(value)


def _one_of(*names: str) -> Callable[[Any], str]:
    """Make a parser of these names, or of their numbers in torch's enums, which start at 1."""

    def read(value: Any) -> str:
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        word = numbered.get(str(value).strip(), _normalized(value))
        if word not in names:
            raise ValueError(
                f"{_did_you_mean(word, names)}Use {', '.join(names[:-1])} or {names[-1]}"
            )
        return word

    return read


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1, 0.7)
    return f"Did you mean {close[0]}? " if close else ""


def _class_names(value: Any) -> tuple[str, ...]:
    """Parse a list, "A, B", or a list's `repr`, which is what the launcher passes on."""
    items = value if isinstance(value, (list, tuple, set)) else [value]
    names = [each for item in items for each in re.split(r"[\s,;'\"\[\]]+", str(item)) if each]
    if not all(isinstance(each, str) for each in items) or not all(map(str.isidentifier, names)):
        raise ValueError('Use the names of classes, as a list or as "A, B"')
    return tuple(sorted(set(names)))


_STRATEGIES: dict[str, Facts] = {
    "FULL_SHARD": {"layout": "shard", "reshard": True},
    "SHARD_GRAD_OP": {"layout": "shard", "reshard": False},
    "NO_SHARD": {"layout": "replicate"},
    "HYBRID_SHARD": {"layout": "hybrid", "reshard": True},
    "HYBRID_SHARD_ZERO2": {"layout": "hybrid", "reshard": False},
}


def _strategy(value: Any) -> Facts:
    return _STRATEGIES[_one_of(*_STRATEGIES)(value)]


def _reshard(value: Any) -> Facts:
    try:
        return {"reshard": _flag(value)}
    except ValueError:
        try:
            return _strategy(value)
        except ValueError as error:
            raise ValueError(f"{error}, or true or false") from None


def _wrap(value: Any) -> Facts:
    if callable(value):
        return {"wrap": value}
    return {"wrap": _one_of("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")(value)}


def _state_dict_type(value: Any) -> Facts:
    kind = _one_of("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT")(value)
    return {"exports": kind == "FULL_STATE_DICT"}


def _ignored(value: Any) -> Facts:
    if isinstance(value, str):
        try:
            return {"ignored": re.compile(value)}
        except re.error as error:
            raise ValueError(f"That is no regular expression: {error}") from None
    modules = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(hasattr(each, "named_parameters") for each in modules):
        raise ValueError("Use one regular expression for the names of the modules")
    return {"ignored": modules}


def _activation_offload(value: Any) -> Facts:
    is_on = _flag(value)
    return {"offloads_inputs": is_on} | ({"recompute": True} if is_on else {})


def _version(value: Any) -> None:
    if _count(value) not in (1, 2):
        raise ValueError("Use 1 or 2")


def _fact(name: str, read: Callable[[Any], Any]) -> Callable[[Any], Facts]:
    return lambda value: {name: read(value)}


def _unless_empty(name: str, read: Callable[[Any], Any]) -> Callable[[Any], Facts]:
    return lambda value: {name: read(value)} if read(value) else {}


def _checked(read: Callable[[Any], Any]) -> Callable[[Any], Facts]:
    """Make a parser for a key that is validated, but has no effect in shardwise."""

    def check(value: Any) -> Facts:
        read(value)
        return {}

    return check


def _refused(is_on: Callable[[Any], Any], cure: str) -> Callable[[Any], Facts]:
    def check(value: Any) -> Facts:
        if is_on(value):
            raise ValueError(cure)
        return {}

    return check


_NO_XLA = "shardwise.hf does not run on XLA. Remove the key"

SHARD_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "fused_loss": _flag,
    "expert_parallel": _size,
}
"""Keys that torch's FSDP lacks, and their parsers. Each goes to `shard` under its own name."""

FSDP: dict[str, Callable[[Any], Facts]] = {
    "version": _checked(_version),
    "sharding_strategy": _strategy,
    "reshard_after_forward": _reshard,
    "auto_wrap_policy": _wrap,
    "transformer_layer_cls_to_wrap": _unless_empty("classes", _class_names),
    "min_num_params": _unless_empty("min_params", _count),
    "offload_params": _fact("offload", _flag),
    "activation_checkpointing": _fact("recompute", _flag),
    "activation_checkpointing_offload": _activation_offload,
    **{name: _fact(name, read) for name, read in SHARD_OPTIONS.items()},
    "state_dict_type": _state_dict_type,
    "cpu_ram_efficient_loading": _fact("unread", _flag),
    "ignored_modules": _ignored,
    "backward_prefetch": _checked(_one_of("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH")),
    "forward_prefetch": _checked(_flag),
    "limit_all_gathers": _checked(_flag),
    "sync_module_states": _checked(_flag),
    "use_orig_params": _checked(_flag),
    "xla": _refused(_flag, _NO_XLA),
    "xla_fsdp_v2": _refused(_flag, _NO_XLA),
    "xla_fsdp_grad_ckpt": _refused(_flag, _NO_XLA),
    "xla_fsdp_settings": _refused(bool, _NO_XLA),
}
PARALLELISM: dict[str, Callable[[Any], Facts]] = {
    "dp_replicate_size": _fact("replicate", _size),
    "dp_shard_size": _fact("shard", _size),
    "tp_size": _fact("tensor", _size),
    "cp_size": _fact("context", _size),
    "sp_size": _fact("sequence", _size),
    "ep_size": _fact("expert_parallel", _size),
    **dict.fromkeys(("cp_backend", "cp_comm_strategy", "sp_backend"), _checked(str)),
    **dict.fromkeys(("sp_seq_length", "sp_seq_length_is_variable"), _checked(str)),
    "sp_attn_implementation": _checked(str),
}
TUNING = (
    *("backward_prefetch", "forward_prefetch", "limit_all_gathers"),
    *("sync_module_states", "use_orig_params"),
)
"""Keys without effect: the engine does these things in its own way."""

_ALIASES = {
    "cpu_offload": "offload_params",
    "activation_cpu_offload": "activation_checkpointing_offload",
    "backward_prefetch_policy": "backward_prefetch",
    "transformer_cls_to_wrap": "transformer_layer_cls_to_wrap",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
}
_NOTHING = ("", "none", "null")
_PREFIXES = {"fsdp_": FSDP, "parallelism_config_": PARALLELISM}


def _split(key: Any, prefix: str) -> tuple[str, str]:
    name = re.sub(r"[\s-]+", "_", str(key).strip()).lower()
    return (prefix, name.removeprefix(prefix)) if name.startswith(prefix) else ("", name)


def name_of(key: Any, prefix: str) -> str | None:
    """The key's usual spelling, or `None` if there is no such key."""
    name = _split(key, prefix)[1]
    name = _ALIASES.get(name, name)
    return name if name in _PREFIXES[prefix] else None


def suggestion(key: Any, prefix: str, cutoff: float = 0.6) -> str | None:
    own, name = _split(key, prefix)
    known = [*_PREFIXES[prefix], *(_ALIASES if prefix == "fsdp_" else ())]
    return next((own + each for each in difflib.get_close_matches(name, known, 1, cutoff)), None)


def read(given: Mapping[Any, Any], where: str, prefix: str = "fsdp_") -> list[ParsedKey]:
    """Parse a config. Keys that start with `_`, `#` or `//`, and empty values, are skipped."""
    said = []
    for key, value in given.items():
        if re.match(r"\s*(_|#|//|\$|comments?$)", str(key), re.IGNORECASE):
            continue
        name = name_of(key, prefix)
        if name is None:
            meant = suggestion(key, prefix)
            cure = (
                f"Did you mean {meant}?"
                if meant
                else "docs/reference/hugging-face.md lists the keys."
            )
            raise ValueError(f"{where} has the unknown key {str(key)!r:.80}. {cure}")
        if value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING):
            continue
        quote = f"{key}: {getattr(value, 'name', value)!s:.80} in {where}"
        try:
            said.append(ParsedKey(name, _PREFIXES[prefix][name](value), quote))
        except ValueError as error:
            raise ValueError(f"{quote} cannot be used. {error}.") from None
    return said


def read_options(given: Any, where: str) -> list[ParsedKey]:
    """Parse the older form of `TrainingArguments.fsdp`: a list, or "full_shard offload"."""
    items = given if isinstance(given, (list, tuple)) else [given]
    texts = (str(getattr(each, "value", each)) for each in items if each is not None)
    said = []
    for word in (_normalized(each) for text in texts for each in re.findall(r"[\w.-]+", text)):
        quote = f"{word.lower()} in {where}"
        if word in _STRATEGIES:
            said.append(ParsedKey("sharding_strategy", _STRATEGIES[word], quote))
        elif word == "OFFLOAD":
            said.append(ParsedKey("offload_params", {"offload": True}, quote))
        elif word not in ("AUTO_WRAP", "TRUE", "FALSE"):
            known = [each.lower() for each in (*_STRATEGIES, "OFFLOAD", "AUTO_WRAP")]
            raise ValueError(
                f"{where} has the unknown option {word.lower()!r:.80}. "
                f"{_did_you_mean(word.lower(), known)}Use {', '.join(known)}."
            )
    return said


def agreed(said: Iterable[ParsedKey]) -> dict[str, ParsedKey]:
    """Map each fact to the first key that sets it, and raise if two keys contradict each other."""
    found: dict[str, ParsedKey] = {}
    for each in said:
        for fact, value in each.facts.items():
            if (first := found.setdefault(fact, each)).facts[fact] != value:
                raise contradiction(first, each)
    return found


def contradiction(first: ParsedKey, second: ParsedKey) -> ValueError:
    return ValueError(f"{first.quote} contradicts {second.quote}. Change or remove one of them.")
