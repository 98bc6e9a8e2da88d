"""The base of every layer and of the spec's other mappings: fields declared by annotations."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from inspect import get_annotations
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_args

from convcalc.core.layers.facts import KeyTag
from convcalc.core.layers.values import ValueReader, normalized

REQUIRED: Any = object()
"""The default of a field that has none."""


class Field(NamedTuple):
    key: str
    """What a spec calls it, which is nearly always the field's name."""
    default: Any
    reader: ValueReader | None
    notes: tuple[object, ...]


class BadKeys(Exception):
    """Its `reasons` hold each refused key's error, or None for a key that is missing."""

    def __init__(self, reasons: Mapping[str, ValueError | None]) -> None:
        self.reasons = reasons


@dataclass_transform(kw_only_default=True, frozen_default=True)
class KeySchema:
    """A frozen set of keys, with their types, defaults and other spellings.

    Its subclasses are not dataclasses, because generating their methods would slow every start.
    """

    __slots__ = ("__dict__", "given")
    given: Mapping[str, Any]
    """The fields that were set, and not left to their defaults."""

    aliases: ClassVar[dict[str, str]] = {}
    """The other names of each key, separated by spaces. Subclasses add to their parents'."""
    internal: ClassVar[frozenset[str]] = frozenset()
    """Fields that the type name or the convention sets, which a spec cannot."""
    renamed: ClassVar[dict[str, str]] = {}
    """The key of each field that Python cannot name by it, such as `from`."""

    def __init__(self, **fields: Any) -> None:
        """Take the values as they are. It is `from_keys` that reads and checks them."""
        object.__setattr__(self, "__dict__", self.defaults() | fields)
        object.__setattr__(self, "given", fields)

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        """Return the schema with each value read, or raise BadKeys."""
        read = {}
        reasons: dict[str, ValueError | None] = {}
        for name, (key, default, reader, _) in cls.fields().items():
            if key in keys:
                value = keys[key]
                is_unset = value is None and default is None
                try:
                    read[name] = reader.read(value) if reader and not is_unset else value
                except ValueError as error:
                    reasons[key] = error
            elif default is REQUIRED:
                reasons[key] = None
        if reasons:
            raise BadKeys(reasons)
        assert len(read) == len(keys), f"{cls.__name__} lacks one of {[*keys]}"
        return cls(**read)

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with other values, which are not validated."""
        return type(self)(**{**self.given, **changes})

    @classmethod
    @cache
    def fields(cls) -> dict[str, Field]:
        """Return the fields by name, in order, with those of the parents first."""
        fields = {}
        for parent in reversed(cls.__mro__[:-2]):
            for name, annotation in get_annotations(parent).items():
                if getattr(annotation, "__origin__", None) is ClassVar:
                    continue
                notes = _annotations_in(annotation)
                reader = next((each for each in notes if isinstance(each, ValueReader)), None)
                key, default = cls.renamed.get(name, name), getattr(cls, name, REQUIRED)
                fields[name] = Field(key, default, reader, notes)
        return fields

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        return {name: field.default for name, field in cls.fields().items()}

    @classmethod
    @cache
    def spellings(cls) -> dict[str, str]:
        """Return every name that a key goes by, normalized, with the key."""
        keys = [field.key for name, field in cls.fields().items() if name not in cls.internal]
        others = {
            normalized(alias): key
            for parent in reversed(cls.__mro__)
            for key, aliases in getattr(parent, "aliases", {}).items()
            if key in keys
            for alias in aliases.split()
        }
        return others | {normalized(key): key for key in keys}

    @classmethod
    def keys_among(cls, pairs: Iterable[tuple[str, object]]) -> set[str]:
        """Return the keys of `pairs`, with each one that the class knows under its own name."""
        return {cls.spellings().get(normalized(key), key) for key, _ in pairs}

    @classmethod
    @cache
    def keys_tagged(cls, tag: KeyTag) -> frozenset[str]:
        return frozenset(name for name, field in cls.fields().items() if tag in field.notes)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self.given), ()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen, so `{name}` cannot be set")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def _annotations_in(annotation: Any) -> tuple[object, ...]:
    """Return all that a type is made of, such as the reader and tag in `Hidden[Count | None]`."""
    parts = get_args(annotation)
    return (*parts, *_annotations_in(parts[0])) if parts else ()
