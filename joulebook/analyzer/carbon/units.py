"""The units in which carbon intensity is published."""

import re
import unicodedata

# Lignite, the dirtiest fuel, gives about half of this.
MAX_G_PER_KWH = 2_500.0

_GRAMS = {"g": 1.0, "gram": 1.0, "kg": 1e3, "kilogram": 1e3, "lb": 453.592, "pound": 453.592, "t": 1e6, "tonne": 1e6}
_KWH = {"wh": 1e-3, "kwh": 1.0, "mwh": 1e3, "gwh": 1e6, "mj": 1 / 3.6, "gj": 1000 / 3.6}
# One letter is a unit only where it cannot be the end of a word, as it is in avg_kwh.
_UNIT = re.compile(
    r"(kg|kilogram|gram|lb|pound|tonne|(?<![a-z])[gt]|[gt](?=co2))s?"
    r"[\W_]*(?:co2[\W_]*)?(?:eq?[\W_]*)?(?:per[\W_]*)?([kmg]?wh|[mg]j)"
)


def to_g_per_kwh(text: str) -> float | None:
    """The factor for the unit that the text names, if it names one."""
    found = _UNIT.search(unicodedata.normalize("NFKC", text[:500]).casefold())
    return _GRAMS[found[1]] / _KWH[found[2]] if found else None
