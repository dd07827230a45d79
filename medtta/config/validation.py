"""What every group of settings shares, and the one way in which its mistakes are put into words."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
)
from pydantic_core import ErrorDetails

from medtta.errors import InputError
from medtta.user_code import file_of


class Section(BaseModel):
    """A group of settings. The docstring under each one is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


Checked = TypeVar("Checked", bound=BaseModel)


def validated(section: type[Checked], given: object, origin: str, folder: Path = Path()) -> Checked:
    """Check `given`, whose paths start from `folder`. Each message starts with `origin`."""
    try:
        return section.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        problems = dict.fromkeys(_in_words(problem, section) for problem in error.errors())
        raise InputError("\n".join(f"{origin}: {problem}" for problem in problems)) from None


def _in_words(problem: ErrorDetails, section: type[BaseModel]) -> str:
    key = ".".join(str(step) for step in problem["loc"] if step != "[key]")
    if problem["type"] == "missing":
        return f"`{key}` is required. Add it."
    if problem["type"] == "extra_forbidden":
        for step in problem["loc"][:-1]:
            if field := section.model_fields.get(str(step)):
                section = next(_sections_in(field.annotation), section)
        known = [field.alias or name for name, field in section.model_fields.items()]
        close = get_close_matches(str(problem["loc"][-1]).casefold(), known, n=1)
        remedy = f"Did you mean `{close[0]}`?" if close else f"Use any of: {', '.join(known)}."
        return f"unknown key `{key}`. {remedy}"
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"]).rstrip(".")
        return f"`{key}`: {cause}." if key else f"{cause}."
    return f"`{key}`: {problem['msg']}, but it is {problem['input']!r:.80}."


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def as_list(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _anchored(path: Path, info: ValidationInfo) -> Path:
    """Start a relative path from the config's folder."""
    return Path((info.context or {}).get("folder", ""), path.expanduser()).absolute()


def _anchored_code(reference: str, info: ValidationInfo) -> str:
    file = file_of(reference)
    return f"{_anchored(file, info)}:{reference.rpartition(':')[2]}" if file else reference


def _not_empty(path: object) -> object:
    # An empty path would stand for the config's own folder.
    if path is None or (isinstance(path, str) and not path.strip()):
        raise ValueError("is empty. Give a path, or remove the key")
    return path


ConfigPath = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(_anchored)]
Code = Annotated[str, AfterValidator(_anchored_code)]
