"""Values as JSON can hold them."""

import math
from collections.abc import Mapping
from typing import Any


def with_nulls(value: Any) -> Any:
    """None in place of NaN and the infinities, at any depth."""
    if isinstance(value, Mapping):
        return {key: with_nulls(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_nulls, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
