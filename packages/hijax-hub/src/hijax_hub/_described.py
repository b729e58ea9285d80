"""Configs, each described once as a pydantic model. Every error names the file and the key."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple, NoReturn, Self

import pydantic

Size = Annotated[int, pydantic.Field(gt=0, lt=2**31)]
Index = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Positive = Annotated[float, pydantic.Field(gt=0, lt=1e38)]
RESTORE = "Restore the file that came with the weights."


def _lowered(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


ANY_CASE = pydantic.BeforeValidator(_lowered)


def either(*names: str) -> pydantic.AliasChoices:
    """The names that one setting has in different tools. The first that is present counts."""
    return pydantic.AliasChoices(*names)


class Section(NamedTuple):
    """Settings as they were found: the file, and the keys that lead to them in it."""

    values: Mapping[str, object]
    file: str
    at: str = ""

    def key(self, *parts: object) -> str:
        return ".".join(map(str, filter(lambda part: part != "", (self.at, *parts))))

    def within(self, *parts: str, values: Mapping[str, object]) -> "Section":
        return Section(values, self.file, self.key(*parts))


class Fault(ValueError):
    """For validators: what is wrong with one key, where its type alone cannot tell."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(reason)
        self.key = key


class Described(pydantic.BaseModel):
    """Settings of which hijax-hub needs only some. A null counts as absent."""

    model_config = pydantic.ConfigDict(
        strict=True, frozen=True, defer_build=True, allow_inf_nan=False, protected_namespaces=()
    )
    advice: ClassVar[str] = RESTORE

    @pydantic.model_validator(mode="before")
    @classmethod
    def _prepare(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        values = cls.with_defaults(values)
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def with_defaults(cls, values: dict[str, object]) -> dict[str, object]:
        """A chance to fill in defaults that depend on other keys, or that a null turns off."""
        return values

    @classmethod
    def read(cls, *sections: Section) -> Self:
        """Validate the sections as one, in which the earliest that has a key decides it."""
        merged: dict[str, object] = {}
        for section in reversed(sections):
            for key, value in section.values.items():
                if value is not None or key not in merged:
                    merged[key] = value
        try:
            return cls.model_validate(merged)
        except pydantic.ValidationError as error:
            _explain(error, sections, merged, cls.advice)


class Closed(Described):
    """Settings that decide what tensors mean, so a key that nobody described cannot be ignored.

    Attributes:
        harmless: The keys that are known to change no weight, such as a record of calibration.
    """

    model_config = pydantic.ConfigDict(extra="allow")
    advice: ClassVar[str] = "Use a copy of the model that was made without that setting."
    harmless: ClassVar[str] = ""

    @pydantic.model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        known = set(self.harmless.split())
        for field in type(self).model_fields.values():
            known.update(map(str, getattr(field.validation_alias, "choices", ())))
        for key, value in (self.model_extra or {}).items():
            # Tools write every option that they have, and most are off.
            if key not in known and value is not False and value not in ("", [], {}):
                raise Fault(key, "hijax-hub cannot apply it, and it may change the numbers")
        return self


def refuse(section: Section, key: str, reason: str, advice: str = RESTORE) -> NoReturn:
    """For a setting that is valid by itself, and wrong beside something else."""
    value = section.values.get(key)
    has = f"has no {section.key(key)}"
    if value is not None:
        has = f"has {section.key(key)}={reprlib.repr(value)}"
    raise ValueError(f"{section.file} {has}: {reason}. {advice}") from None


def _explain(
    error: pydantic.ValidationError,
    sections: tuple[Section, ...],
    merged: Mapping[str, object],
    advice: str,
) -> NoReturn:
    # Each member of a union has an error, and the one that got furthest says most.
    errors = error.errors()
    rivals = [each for each in errors if each["loc"][:1] == errors[0]["loc"][:1]]
    found = max(rivals, key=lambda each: len(each["loc"]))
    cause = found.get("ctx", {}).get("error")
    steps = [*found["loc"], *([cause.key] if isinstance(cause, Fault) else [])]
    # pydantic's path also names the members of unions, which are no keys of the file.
    keys: list[object] = []
    value: object = merged
    for number, step in enumerate(steps):
        is_named = number == len(steps) - 1 and (found["type"] == "missing" or cause is not None)
        if isinstance(value, Mapping) and (step in value or is_named):
            keys.append(step)
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int):
            keys.append(step)
            value = value[step] if step < len(value) else None
    holds = lambda section: keys and section.values.get(keys[0]) is not None
    section, key = next(filter(holds, sections), sections[0]), ".".join(map(str, keys))
    reason = str(cause or found["msg"]).replace("Input should", "it must")
    if found["type"] == "missing":
        reason = "it is required"
    if found["type"] != "literal_error" and not (isinstance(cause, Fault) and value is not None):
        advice = RESTORE
    refuse(section._replace(values={key: value}), key, reason[0].lower() + reason[1:], advice)
