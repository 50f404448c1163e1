"""What the transforms know of the activations that context parallelism splits."""

from collections.abc import Callable

from torch import Tensor


class Part(Tensor):
    """Has the shape of the entire sequence, and holds this rank's tokens."""

    @property
    def local(self) -> Tensor:
        raise NotImplementedError

    def entire(self) -> Tensor:
        raise NotImplementedError

    def maker(self) -> Callable[[Tensor], Tensor]:
        """Makes such a part of another `local`. It does not keep this one alive."""
        raise NotImplementedError

    def sum_over_tokens(self, total: Callable[[Tensor, Tensor], Tensor], labels: Tensor) -> Tensor:
        """`total(self, labels)` for a sum over rows, of which each rank computes its own."""
        raise NotImplementedError
