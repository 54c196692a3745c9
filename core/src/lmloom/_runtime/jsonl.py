"""JSON that any parser accepts."""

import json
import math
from typing import Any


def finite(value: Any) -> Any:
    """Replace each infinity and NaN with None, as JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(value: Any) -> str:
    return json.dumps(finite(value), default=str) + "\n"
