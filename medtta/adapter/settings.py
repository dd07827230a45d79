"""The settings that methods share. Each one's description is the docstring under it."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from medtta.config.validation import Section, validated

Fraction = Annotated[float, Field(ge=0, le=1)]
Order = Literal["sequential", "interleaved", "shuffled"]
Timing = Literal["before", "after"]
NormChoice = Literal["source", "batch", "iabn", "ttn"]


class Settings(Section):
    batch_size: PositiveInt = 8
    """Slices or windows in a batch."""
    order: Order = "sequential"
    """Whether a batch holds neighbouring slices, evenly spread ones, or random ones."""
    guard: bool = False
    """Check each mask against the unadapted network's, and keep the sounder one."""

    @classmethod
    def parse(cls, method: str, given: dict[str, Any]) -> Self:
        return validated(cls, given, f"Method {method}")

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """A setting that only gets another default keeps its description."""
        for base in cls.__mro__[1:]:
            for name, field in getattr(base, "__pydantic_fields__", {}).items():
                own = cls.model_fields[name]
                own.description = own.description or field.description


class GradientSettings(Settings):
    lr: PositiveFloat = 1e-3
    """Adam's learning rate."""
    steps: PositiveInt = 1
    """Updates on each batch."""
    predict: Timing = "before"
    """Whether a batch's mask is predicted before or after its update."""
    parameters: Literal["norm", "all"] = "norm"
    """What is trained: the norm layers' scales and shifts, or all weights."""
    norm: NormChoice = "batch"
    """The statistics that norm layers use: the source's, the batch's, or those of IABN or TTN."""
