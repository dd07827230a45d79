"""The declaration of how a network wants its input. Importing it does not load torch."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal, Protocol, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    field_validator,
    model_validator,
)

from medtta.data.intensity import Step, as_list
from medtta.data.volume import Volume
from medtta.errors import InputError

if TYPE_CHECKING:
    from medtta.data.prepared import Prepared

Length = Annotated[int, Field(ge=1, le=2**15)]


class Preprocessor(Protocol):
    """A `Preprocess`, or the preprocessing that a model brings with it."""

    def prepare(self, volume: Volume) -> "Prepared": ...


class Padding(BaseModel):
    """Margins, equal on opposite sides, up to `size` and then to a `multiple`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    size: tuple[Length, Length] = (1, 1)
    multiple: Length = 1
    value: float = 0.0


class Preprocess(BaseModel):
    """Applied in this order: colour, orientation, layout, intensity, size or spacing, pad."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    orientation: str | None = None
    """The directions of x, y and z, such as `LPS`, or `native` for the file's own."""
    layout: Literal["zyx", "zxy", "yzx", "yxz", "xyz", "xzy"] | None = None
    """The axes along which slices, rows and columns follow one another."""
    intensity: Annotated[tuple[Step, ...], BeforeValidator(as_list)]
    size: tuple[Length, ...] | None = Field(None, min_length=2, max_length=3)
    spacing: tuple[PositiveFloat, ...] | None = Field(None, min_length=2, max_length=3)
    pad: Padding | None = None
    colour: Literal["grey", "rgb"] | None = None

    @field_validator("orientation")
    @classmethod
    def _check_orientation(cls, code: str | None) -> str | None:
        if code is None or code.lower() == "native":
            return code and "native"
        code = code.upper()
        if len(code) != 3 or not all(set(code) & set(pair) for pair in ("LR", "AP", "SI")):
            raise ValueError("give one letter from each of L/R, A/P and S/I, as in LPS, or native")
        return code

    @field_validator("layout", "colour", mode="before")
    @classmethod
    def _any_spelling(cls, value: object) -> object:
        return value.lower().replace("gray", "grey") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_resampling(self) -> Self:
        if self.size and self.spacing:
            raise ValueError("give size or spacing, since either decides the other")
        return self

    @classmethod
    def parse(cls, settings: Mapping[str, object]) -> Self:
        """Validate settings that were given from Python."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise InputError(
                f"preprocess: {'; '.join(problems)}. Its keys are {', '.join(cls.model_fields)}."
            ) from None

    def prepare(self, volume: Volume) -> "Prepared":
        """The network's input for this scan, with the way back to the scan's grid."""
        from medtta.data.preparation import prepare

        return prepare(volume, self)
