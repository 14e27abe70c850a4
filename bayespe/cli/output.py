"""JSON and CSV for other programs."""

import json
import math
from collections.abc import Mapping
from typing import Any

from bayespe.files import replacing


def plain(value: Any) -> Any:
    """As strict JSON has no NaN or infinity, NaN becomes null, and infinities the strings "inf" and "-inf"."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def as_json(value: Any) -> str:
    return json.dumps(plain(value), indent=1, allow_nan=False, default=str)


def write_csv(table: Any, path: str) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    table = table.reset_index()
    for column in table.select_dtypes(exclude="number"):
        text = table[column].astype(str)
        is_formula = text.str.match(r"\s*[=+\-@]|[\t\r]") & ~text.str.fullmatch(r"[+-]?[\d.]+")
        table[column] = text.mask(is_formula, "'" + text)
    with replacing(path) as draft:
        table.to_csv(draft, index=False, encoding="utf-8-sig")


def save_figure(figure: Any, path: str) -> None:
    with replacing(path) as draft:
        figure.savefig(draft, format=path.rpartition(".")[2] if "." in path else "png", dpi=120)
