"""Typed configs, and pydantic's complaints put as Plait errors."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from plait.errors import InputError, suggest


class Config(BaseModel):
    """A frozen set of settings that refuses keys it does not know."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_by_name=True,
        ser_json_inf_nan="constants",  # Or else a setting of -inf would be stored as null.
        serialize_by_alias=True,
        arbitrary_types_allowed=True,
        defer_build=True,
        protected_namespaces=(),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads a bare `no` or `on` as a boolean, which pydantic would take for 0 or 1."""
        if isinstance(value, bool):
            kinds = set(_leaves(cls.model_fields[str(info.field_name)].annotation))
            if kinds & {int, float} and not kinds & {bool, Any}:
                raise ValueError("expected a number")
        return value


C = TypeVar("C", bound=BaseModel)


def validate(schema: type[C], data: object, place: str = "") -> C:
    """Parse `data`, or raise an error that names the first wrong key under `place`."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one; the misspelling is the useful half.
        first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
    path = _keys_present(data, first["loc"], keep_last=first["type"] == "missing")
    hint = ""
    if first["type"] == "extra_forbidden":
        cause, hint = "unknown key", suggest(path[-1], _keys_at(schema, path[:-1]))
    elif first["type"] == "missing":
        cause = "a value is required"
    elif first["type"] == "too_short" and first["input"] == {}:
        cause = "should not be empty"
    else:
        cause = first["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not isinstance(first["input"], dict):
            cause += f", got {reprlib.repr(first['input'])}"
    if place:
        raise InputError(cause, place=".".join([place, *path]), hint=hint)
    raise InputError(f"{'.'.join(path)}: {cause}" if path else cause, hint=hint)


def _leaves(annotation: Any) -> Iterator[Any]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _leaves(argument)
    elif annotation.__hash__ is not None:
        yield annotation


def _keys_present(data: Any, location: tuple[int | str, ...], *, keep_last: bool) -> list[str]:
    """The location without the names of union members that pydantic mixes into it."""
    path = []
    for key in location:
        if (isinstance(data, dict) and key in data) or (
            isinstance(data, list | tuple) and isinstance(key, int) and key < len(data)
        ):
            data = data[key]  # type: ignore[index]
            path.append(str(key))
    return [*path, str(location[-1])] if keep_last else path


def _keys_at(schema: type[BaseModel], path: list[str]) -> list[str]:
    for key in path:
        field = schema.model_fields.get(key)
        for kind in _leaves(field.annotation) if field else ():
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                schema = kind
    return [field.alias or name for name, field in schema.model_fields.items()]
