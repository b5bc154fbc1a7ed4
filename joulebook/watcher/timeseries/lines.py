"""Samples as InfluxDB's line protocol, and the same samples out of what VictoriaMetrics exports.

The lines are made here, since the client's `Point` lets a backslash or a line break in a name change what is stored.
"""

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import GPU, HOLD, JOB, METER, NODE, PART, STEP, Block, Series

_SAMPLE = "joulebook_sample_"
PROBE = "joulebook_stream"

# The tags that name a series of each kind, and the labels that are written beside them.
_NAMING = {
    NODE: (),
    METER: ("sensor", "meter"),
    GPU: ("uuid",),
    JOB: ("job_id",),
    STEP: ("job_id", "step"),
    PART: ("job_id", "part"),
    HOLD: ("job_id", "uuid"),
}
_DESCRIBING = {METER: ("domain",), GPU: ("model",), JOB: ("user",)}
_NAME_TAGS = sorted({"name", *(tag for tags in _NAMING.values() for tag in tags)})
# InfluxDB 3 lets no field share a tag's name.
_RESERVED = {*_NAME_TAGS, "cluster", "node", "domain", "model", "user", "time", "site"}
_MAX_TAG_CHARACTERS = 200

# VictoriaMetrics promises 12 significant digits, so a longer number's last digits go in a field of their own.
_EXACT_BELOW = 10**12
_LOW_MODULUS = 10**11
_HALVES = struct.Struct(">II")
_DOUBLE = struct.Struct(">d")

SeriesKey = tuple[str, ...]  # a metric's name, and the values of the tags that name its series
Readings = Mapping[SeriesKey, Mapping[int, float]]  # by time


def tag_value(text: str | None) -> str:
    """As the server stores it. Two names never get the same value, and none holds what a server might act on."""
    if not text or text == "-":
        return "%2D" if text else "-"
    if not text.isprintable() or re.search(r'[\\%"]', text):
        text = "".join(one if one.isprintable() and one not in '\\%"' else _percent(one) for one in text)
    return text if len(text) <= _MAX_TAG_CHARACTERS else f"{text[:_MAX_TAG_CHARACTERS]}%%{_hash(text)}"


def line_start(measurement: str, node: NodeInfo, tags: Mapping[str, str | None]) -> str:
    """Every tag is always there, since InfluxDB 3 fixes a table's tags at its first write."""
    named = sorted({"cluster": node.cluster, "node": node.name, **tags}.items())
    return measurement + "".join(f",{tag}={_escaped(value)}" for tag, value in named)


def probe_line(time_ms: int) -> str:
    """A line that any working server takes."""
    return f"{PROBE} up=1i {time_ms}"


def sample_lines(block: Block, *, exact: bool) -> Iterator[str]:
    """`exact` adds the fields from which a server of doubles gives back every digit."""
    for series in block.series:
        described = {label: series.labels.get(label) for label in _DESCRIBING.get(series.kind, ())}
        start = line_start(_measurement(series.kind), block.node, {**_naming(series), **described})
        fields = [_word(name) for name in series.columns]
        for time_ms, *values in zip(block.times_ms[series.first :], *series.columns.values()):
            known = [
                f"{field}={value}i,{field}_low={value % _LOW_MODULUS}i"
                if exact and value >= _EXACT_BELOW
                else f"{field}={value}i"
                for field, value in zip(fields, values)
                if value is not None
            ]
            if known:
                yield f"{start} {','.join(known)} {time_ms}"
    for name, readings in block.metrics.items():
        start = line_start(f"{_SAMPLE}site", block.node, {"name": name})
        for time_ms, reading in zip(block.times_ms, readings):
            if reading is not None:
                high, low = _HALVES.unpack(_DOUBLE.pack(reading))
                bits = f",bits_high={high}i,bits_low={low}i" if exact else ""
                yield f"{start} value={float(reading)!r}{bits} {time_ms}"


def selector(cluster: str, node: str) -> str:
    """All of a node's samples, in MetricsQL. A tag's value holds no quote or backslash."""
    return f'{{__name__=~"{_SAMPLE}.+",cluster="{tag_value(cluster)}",node="{tag_value(node)}"}}'


def series_key(metric: str, tags: Mapping[str, str]) -> SeriesKey:
    return metric, *(tags.get(tag, "") for tag in _NAME_TAGS)


def outline_of(block: Block) -> Block:
    """Its times, names and labels, without a reading."""
    series = [replace(one, columns={name: [] for name in one.columns}) for one in block.series]
    return replace(block, series=series, metrics={name: [] for name in block.metrics})


def filled(outline: Block, readings: Readings) -> Block:
    """Only its digest tells whether this is the block that was written."""
    series = []
    for one in outline.series:
        tags = {tag: tag_value(value) for tag, value in _naming(one).items()}
        times_ms = outline.times_ms[one.first : one.first + one.length]
        columns = {}
        for name in one.columns:
            metric = f"{_measurement(one.kind)}_{_word(name)}"
            columns[name] = [_whole(*pair) for pair in _pairs(readings, (metric, f"{metric}_low"), tags, times_ms)]
        series.append(replace(one, columns=columns))
    halves = (f"{_SAMPLE}site_bits_high", f"{_SAMPLE}site_bits_low")
    metrics = {
        name: [_double(*pair) for pair in _pairs(readings, halves, {"name": tag_value(name)}, outline.times_ms)]
        for name in outline.metrics
    }
    return replace(outline, series=series, metrics=metrics)


def digest_of(block: Block) -> bytes:
    columns = [list(series.columns.values()) for series in block.series]
    return hashlib.blake2b(msgspec.msgpack.encode((columns, block.metrics)), digest_size=16).digest()


def _pairs(
    readings: Readings, metrics: Iterable[str], tags: Mapping[str, str], times_ms: list[int]
) -> Iterator[tuple[float | None, float | None]]:
    one, other = (readings.get(series_key(metric, tags), {}) for metric in metrics)
    return zip(map(one.get, times_ms), map(other.get, times_ms))


def _whole(rounded: float | None, low: float | None) -> int | None:
    if rounded is None or not 0 <= rounded <= 2**63:
        return None
    if low is None or not 0 <= low < _LOW_MODULUS:
        return round(rounded)
    return round((rounded - low) / _LOW_MODULUS) * _LOW_MODULUS + round(low)


def _double(high: float | None, low: float | None) -> float | None:
    if high is None or low is None or not (0 <= high < 2**32 and 0 <= low < 2**32):
        return None
    return float(_DOUBLE.unpack(_HALVES.pack(int(high), int(low)))[0])


def _naming(series: Series) -> dict[str, str]:
    if series.kind in _NAMING:
        return dict(zip(_NAMING[series.kind], series.name))
    return {"name": "/".join(series.name)}  # from a newer collector


def _measurement(kind: str) -> str:
    return _SAMPLE + (kind if kind in _NAMING else _word(kind))


@lru_cache(1024)
def _word(name: str) -> str:
    """A kind's or a column's name, which a collector is free to make up."""
    plain = re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) and name not in _RESERVED
    return name if plain else f"x{_hash(name)}"


def _escaped(text: str | None) -> str:
    return tag_value(text).replace(",", r"\,").replace("=", r"\=").replace(" ", r"\ ")


def _percent(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
