"""The settings that methods share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from medtta.config.validation import Section, validated

Fraction = Annotated[float, Field(ge=0, le=1)]
Order = Literal["sequential", "interleaved"]
Timing = Literal["before", "after"]
NormChoice = Literal["source", "batch", "iabn", "ttn"]


class Settings(Section):
    batch_size: PositiveInt = 8
    order: Order = "sequential"
    guard: bool = False

    @classmethod
    def parse(cls, method: str, given: dict[str, Any]) -> Self:
        return validated(cls, given, f"Method {method}")


class GradientSettings(Settings):
    lr: PositiveFloat = 1e-3
    steps: PositiveInt = 1
    predict: Timing = "before"
    parameters: Literal["norm", "all"] = "norm"
    norm: NormChoice = "batch"
