"""nnU-Net's two ways of averaging logits, as modules that can adapt like any other."""

from collections.abc import Sequence
from itertools import combinations

from torch import Tensor, nn


class Ensemble(nn.Module):
    """The mean logits of several folds."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        first, *others = self.members
        return sum((member(images) for member in others), first(images)) / len(self.members)


class Mirrored(nn.Module):
    """The mean logits over every combination of flips along the given spatial axes."""

    def __init__(self, network: nn.Module, axes: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        dims = [axis + 2 for axis in axes]
        self.flips = [flip for n in range(1, len(dims) + 1) for flip in combinations(dims, n)]

    def forward(self, images: Tensor) -> Tensor:
        flipped = sum(self.network(images.flip(dims)).flip(dims) for dims in self.flips)
        # The plain pass runs last, so that hooks are left holding features that match the output.
        return (flipped + self.network(images)) / (len(self.flips) + 1)


def unmirrored(network: nn.Module) -> nn.Module:
    return network.network if isinstance(network, Mirrored) else network
