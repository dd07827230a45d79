"""One predicted mask against its reference."""

from collections.abc import Mapping

from medtta.data.mask import Mask
from medtta.evaluation.metrics import Measures, measure
from medtta.evaluation.settings import Evaluation


def score_masks(
    prediction: Mask, reference: Mask, classes: Mapping[int, str], settings: Evaluation
) -> list[Measures]:
    """A row per class, then per region. Both masks must be on the reference's grid."""
    structures = {name: (value,) for value, name in classes.items() if value} | settings.regions
    spacing = reference.grid.spacing
    return [
        {
            "class": name,
            **measure(
                prediction.select(values), reference.select(values), spacing, settings.tolerance
            ),
            "region": name in settings.regions,
        }
        for name, values in structures.items()
    ]
