"""Values as the reports print them."""

import json


def percent(share: float | None, digits: int = 3) -> str:
    """Format a share, which never reads 0% or 100% unless it is exactly that."""
    if share is None:
        return "-"
    if 1 <= share < 1e4:
        return f"{share:,.0%}"
    return f"{min(share, 0.999):.1%}" if 0.99 < share < 1 else f"{figure(100 * share, digits)}%"


def figure(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return f"{value:#.{digits}g}".removesuffix(".") if value else "0"


def cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.6f}"


def amount(count: int) -> str:
    """Format a count as models are named: 135M, 1.24B."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= 0.9995 * scale:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:,}"


def setting(value: object, most: int = 60) -> str:
    """Format a value from a JSON file, cut to fit on a line."""
    text = "(none)" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else f"{text[: most - 3]}..."
