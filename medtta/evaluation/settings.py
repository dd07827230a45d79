"""What a user can say about how masks are scored."""

from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from medtta.errors import InputError


class Evaluation(BaseModel):
    """The config's `evaluation`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tolerance: float = Field(default=1.0, ge=0, allow_inf_nan=False)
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
