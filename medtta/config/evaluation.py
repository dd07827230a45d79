"""What a user can say about how masks are scored."""

from collections.abc import Mapping

from pydantic import Field, PositiveInt

from medtta.config.validation import Section
from medtta.errors import InputError


class Evaluation(Section):
    """The config's `evaluation`."""

    tolerance: float = Field(default=1.0, ge=0)
    """Of surface Dice: in mm, or in voxels where a grid has no spacing."""
    regions: dict[str, tuple[PositiveInt, ...]] = {}
    """Unions of label values, scored beside the classes."""

    def check(self, classes: Mapping[int, str]) -> None:
        """Refuse regions that these classes cannot make up."""
        for name, values in self.regions.items():
            if name in classes.values():
                raise InputError(f"The region {name!r} has the name of a class. Rename it.")
            if not values or not set(values) <= set(classes):
                raise InputError(
                    f"The region {name!r} is made of labels {list(values)}, but the classes are "
                    f"{sorted(classes)}. List one or more of those."
                )
