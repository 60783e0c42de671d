"""Scaling an image's values to 8 bits, by a range that ignores hot pixels and no-data fills."""

import numpy as np

ValueRange = tuple[float, float]  # the values that become black and white

_WIDENED = 257  # an 8-bit image that is saved in 16 bits is multiplied by this
_TAIL = 0.02  # the share of the pixels, at each end, that may be scattered outliers
_FILLS = 2  # how many distinct values at each end may be no-data fills, of any area
_FEW = 16  # an image with fewer values than this may be a map of classes


def to_uint8(values: np.ndarray, value_range: ValueRange | None = None) -> np.ndarray:
    """Scales `[height, width, ...]` values to 0 to 255. NaN and masked values become 0."""
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise ValueError(f"The image is {values.dtype}. Give integers or floats.")
    if value_range is None:
        plain = np.ma.filled(values, 0)
        if plain.dtype == np.uint8:
            return plain
        if plain.dtype.str[1:] == "u2" and not (plain % _WIDENED).any():
            return (plain // _WIDENED).astype(np.uint8)
    values = np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    low, high = _scene_range(values) if value_range is None else _checked_range(value_range)
    values = values.astype(np.float64, copy=False)
    values.clip(low, high, out=values)
    values -= low
    values *= 255 / ((high - low) or 1)
    return np.rint(np.nan_to_num(values, copy=False), out=values).astype(np.uint8)


def _scene_range(values: np.ndarray) -> ValueRange:
    """The range without outliers, which are further from the `_bulk` than the bulk is wide."""
    levels = np.unique(values)
    levels = levels[np.isfinite(levels)].astype(np.float64)
    if not levels.size:
        raise ValueError("The image has no finite value. Check how it was read.")
    has_few = len(levels) < _FEW
    inner = levels[1:-1] if has_few else levels[_FILLS:-_FILLS]
    if len(inner) < 2:
        return levels[0], levels[-1]
    low, high = (inner[0], inner[-1]) if has_few else _bulk(values, inner[0], inner[-1])
    if low == high:
        low, high = inner[0], inner[-1]
    low, high = max(low - (high - low), levels[0]), min(high + (high - low), levels[-1])
    if has_few:  # an outlying class keeps a grey of its own
        return low, high
    kept = levels[(low <= levels) & (levels <= high)]
    return kept[0], kept[-1]


def _bulk(values: np.ndarray, least: float, greatest: float) -> ValueRange:
    """The range of the middle 96% of the values from `least` to `greatest`.

    It is widened to any value that fills a 3 x 3 block. A cell or a star may have as few pixels as
    a sensor has hot ones, but a cell's pixels lie together.
    """
    values = np.where((least <= values) & (values <= greatest), values, np.nan)
    low, high = np.nanquantile(values, (_TAIL, 1 - _TAIL), method="nearest")
    return (
        float(np.fmin.reduce(_over_blocks(np.maximum, values), None, initial=low)),
        float(np.fmax.reduce(_over_blocks(np.minimum, values), None, initial=high)),
    )


def _over_blocks(function: np.ufunc, values: np.ndarray) -> np.ndarray:
    """The minimum or maximum of each block of three by three pixels."""
    for _ in range(2):
        partial = function(values[:-2], values[1:-1])
        values = function(partial, values[2:], out=partial).swapaxes(0, 1)
    return values


def _checked_range(value_range: ValueRange) -> ValueRange:
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = np.nan
    if not (np.isfinite(high - low) and low < high):
        raise ValueError(
            f"value_range is {value_range!r}. Give the value for black and a greater one for "
            "white, like (0, 4095)."
        )
    return low, high
