"""What a backward will reach, found before it starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from shardwise import _private
from shardwise._engine import saved_weights
from shardwise._engine.passes import Passes


class Reached(NamedTuple):
    leaves: list[Tensor]
    functions: list[Node]
    """The nodes of custom autograd Functions."""
    passes: list[Passes]
    """Those of the sharded calls that the walk has jumped over."""


def walk(roots: Sequence[Any], *, is_exact: bool = False) -> Reached:
    """Unless `is_exact`, it jumps over sharded calls."""
    stack = [node for node in map(_node_of, roots) if node is not None]
    seen, reached = set[object](), Reached([], [], [])
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if _private.sequence_number(node) == _private.LEAF_NUMBER:
            reached.leaves.append(getattr(node, "variable", None))  # type: ignore[arg-type]
        elif is_exact or (frontier := saved_weights.frontier_of(node)) is None:
            stack += [next for next, _ in node.next_functions if next is not None]
            if _private.function_of(node):
                reached.functions.append(node)
        elif frontier not in seen:
            seen.add(frontier)
            stack += frontier.nodes
            reached.leaves.extend(frontier.parameters.values())
            reached.passes.append(frontier.passes)
    return reached


def leaf_ids(inputs: Sequence[Any]) -> set[int]:
    """Of the leaves that a backward with these `inputs` is limited to."""
    return {id(getattr(getattr(each, "node", None), "variable", each)) for each in inputs}


def _node_of(root: Any) -> Node | None:
    return _private.node_of(root) if isinstance(root, Tensor) else root.node
