"""Converting between dataclass records and JSON data, with validation by pydantic."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from aurora.common.errors import InputError

_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)

_SECRET_NAME = re.compile(r"(?i)token|key|secret|password|credential|auth")


def parse_record[T](record_type: type[T], value: object, location: object) -> T:
    """Build a record from JSON data. No type is coerced, so "3" is rejected for a numeric field."""
    try:
        return _get_adapter(record_type).validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the value"
        problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.80}. {first['msg']}"
        raise InputError(f"{location}: {field} {problem}.") from error


def to_json(record: Any) -> Any:
    """Convert a record to JSON data, with each field's alias as its key. A field at its default value is omitted."""
    return _get_adapter(type(record)).dump_python(record, mode="json", exclude_defaults=True, by_alias=True)


def may_be_secret(name: str, value: Any) -> bool:
    """Return whether a setting is named like a secret, or contains one that is. A number, as in max_tokens, is not."""
    text = json.dumps({name: value}) if isinstance(value, dict | list | tuple) else name
    return not isinstance(value, int | float) and bool(_SECRET_NAME.search(text))


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into one dict with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten_settings(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
