"""What becomes of a network's decisions on their way to the saved mask, seen on its own grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from medtta.data.io.mask import Mask
from medtta.models.outputs import Drawing, Output
from medtta.preprocessing.prepared import Batch, Prepared

MaskOf = Callable[[Prepared, Iterator[Batch]], Mask]


def drawing_of(prepared: Prepared, output: Output, mask_of: MaskOf) -> Drawing:
    """How this scan's mask follows from the logits. `mask_of` makes it, post-processing and all."""
    channel_labels = prepared.channel_labels.fitted(output.kind, output.channels)
    drawing = Drawing(
        output.kind,
        output.channels,
        drawn=channel_labels.drawn,
        competing=channel_labels.competing(output.kind),
        order=channel_labels.order,
        regions=channel_labels.regions,
        thresholds=channel_labels.thresholds,
        labels_assumed=not prepared.channel_labels.drawn,
    )
    finish = _Finish(prepared, drawing, mask_of)
    changes = prepared.is_postprocessed or finish.padding is not None
    return replace(drawing, finish=finish) if changes else drawing


@dataclass(frozen=True, eq=False)
class _Finish:
    prepared: Prepared
    drawing: Drawing
    mask_of: MaskOf

    @cached_property
    def padding(self) -> Tensor | None:
        """The network's voxels that lie outside the scan, if any do."""
        if self.prepared.is_only_turned:
            return None
        inside = self.prepared.resampled(np.ones(self.prepared.grid.shape, np.uint8))
        return None if inside.all() else inside[:, None] == 0

    def __call__(self, decisions: Tensor) -> Tensor:
        if self.padding is not None:
            decisions = decisions * ~self.padding
        if not self.prepared.is_postprocessed:
            return decisions
        after = self._there_and_back(self.prepared, decisions)
        if self.prepared.is_only_turned:
            return after
        # Resampling alone moves the edges, so only what the post-processing touched is taken over.
        before = self._there_and_back(self.prepared.without_postprocessing(), decisions)
        finished = decisions.clone()
        for ours, theirs, touched in zip(
            finished.unbind(1), after.unbind(1), (before != after).unbind(1), strict=True
        ):
            if touched.any():
                differing = (ours != theirs).numpy()
                taken = ndimage.binary_propagation(touched.numpy() & differing, mask=differing)
                ours.copy_(theirs.where(torch.from_numpy(taken), ours))
        return finished

    def _there_and_back(self, prepared: Prepared, decisions: Tensor) -> Tensor:
        numbers = torch.arange(len(decisions)).split(1)
        mask = self.mask_of(prepared, ((n, self.drawing.logits_for(decisions[n])) for n in numbers))
        labels = self.drawing.labels
        if not self.drawing.is_label_map:
            wanted = ([label] if label else [] for label in labels)
            return torch.stack([prepared.resampled(mask.select(one)) for one in wanted], 1)
        places = np.zeros(256, np.uint8)
        places[list(labels)] = range(1, len(labels) + 1)
        return prepared.resampled(places[mask.flattened().array])[:, None]
