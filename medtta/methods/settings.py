"""The settings that methods share."""

from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from medtta.errors import InputError

Fraction = Annotated[float, Field(ge=0, le=1)]
Order = Literal["sequential", "interleaved"]
Timing = Literal["before", "after"]
NormChoice = Literal["source", "batch", "iabn", "ttn"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    batch_size: PositiveInt = 8
    order: Order = "sequential"
    guard: bool = False

    @classmethod
    def parse(cls, method: str, given: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = " ".join(cls._explain(problem) for problem in error.errors())
            raise InputError(f"Method {method}: {problems}") from None

    @classmethod
    def _explain(cls, problem: Any) -> str:
        if not problem["loc"]:
            return f"{problem['ctx']['error']}"
        key = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            return f"{key} is {problem['input']!r}. {problem['msg']}."
        nearest = get_close_matches(key, cls.model_fields, 1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        return f"there is no setting {key!r}.{hint} It takes: {', '.join(cls.model_fields)}."


class GradientSettings(Settings):
    lr: PositiveFloat = 1e-3
    steps: PositiveInt = 1
    predict: Timing = "before"
    parameters: Literal["norm", "all"] = "norm"
    norm: NormChoice = "batch"
