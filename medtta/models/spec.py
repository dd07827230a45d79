"""The `model` section of a config. Importing it does not load torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
)

from medtta.data.preprocess import Preprocess

Fold = NonNegativeInt | Literal["all"]
Patch = Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)]

ADAPTER_OPTIONS = {"output", "output_key", "features", "patch", "context"}


class ModelSpec(BaseModel):
    """Where a trained network is, how to build it, and how to read its output."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
    )

    path: Path
    class_name: str | None = Field(default=None, alias="class")
    args: dict[str, Any] = {}
    weights_key: str | None = None
    trust: bool = False
    folds: Annotated[tuple[Fold, ...], Field(min_length=1)] | None = None
    orientation: str | None = None
    mirror: bool = False
    output: Literal["auto", "softmax", "sigmoid"] = "auto"
    output_key: int | str | None = None
    features: str | None = None
    patch: Patch | None = None
    context: NonNegativeInt = 0

    @field_validator("folds", mode="before")
    @classmethod
    def _one_fold_is_a_list(cls, folds: object) -> object:
        return [folds] if isinstance(folds, int | str) else folds

    @field_validator("orientation")
    @classmethod
    def _spelt_as_in_preprocess(cls, code: str | None) -> str | None:
        try:
            return Preprocess.model_validate({"orientation": code, "intensity": "none"}).orientation
        except ValidationError as error:
            raise ValueError(error.errors()[0]["ctx"]["error"]) from None

    @property
    def class_file(self) -> Path | None:
        """The file of a `class` written as `networks.py:MyNet`."""
        file, _, _ = (self.class_name or "").rpartition(":")
        return Path(file) if file.endswith(".py") else None

    def anchored(self, folder: Path) -> Self:
        """This spec with its relative paths starting from `folder`."""
        changes: dict[str, object] = {"path": folder / self.path.expanduser()}
        if self.class_name and self.class_file:
            name = self.class_name.rpartition(":")[2]
            changes["class_name"] = f"{folder / self.class_file.expanduser()}:{name}"
        return self.model_copy(update=changes)

    def adapter_options(self) -> dict[str, Any]:
        """The keyword arguments of `medtta.adapt` that this spec changes from their defaults."""
        return self.model_dump(include=ADAPTER_OPTIONS, exclude_defaults=True)
