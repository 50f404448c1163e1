"""The tensors of a model that a call has to shard. `_setup/survey.py` makes this list."""

from dataclasses import dataclass, field

from torch import Tensor, nn

Place = tuple[nn.Module, str]
"""A module, and the name of one of its own parameters or buffers."""


@dataclass(eq=False)
class Entry:
    """A parameter or a buffer, however many names it has."""

    name: str
    tensor: Tensor
    heads: list[nn.Module]
    """The modules that head a unit and enclose all of its uses, outermost first."""
    places: list[Place] = field(default_factory=list)
    is_parameter: bool = False
    is_meta: bool = False
    """Whether it is on the meta device on rank 0."""
    is_deferred: bool = False
    """Whether it comes from `deferred_init` on rank 0."""
    doubt: str | None = None
    """Why its initial values may not be those that the constructor meant."""
    has_grad: bool = False
    """Whether it has a gradient on any rank."""
    differs_in_graph: bool = False
    """Whether a graph may have computed with values that are not rank 0's."""


@dataclass
class Inventory:
    entries: list[Entry] = field(default_factory=list)
    modules: dict[nn.Module, str] = field(default_factory=dict)
    """All modules, with their names."""
    heads: set[nn.Module] = field(default_factory=set)
    aliases: list[tuple[Tensor, nn.Module, str]] = field(default_factory=list)
    """New names for shards that exist already."""
    extras: list[Entry] = field(default_factory=list)
    """Deferred tensors that only need their values: plain attributes, and ignored ones."""

    def groups(self) -> dict[nn.Module, list[Entry]]:
        """The entries of each head, in the model's order."""
        groups: dict[nn.Module, list[Entry]] = {module: [] for module in self.modules}
        for entry in self.entries:
            groups[entry.heads[-1]].append(entry)
        return {head: entries for head, entries in groups.items() if entries}
