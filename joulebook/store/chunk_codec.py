"""Packs a long block tightly, and without loss.

In a chunk, each column becomes its steps, less the smallest, over their common divisor. All columns are then laid out
byte plane by byte plane, since the high bytes are nearly all zero, and each plane is compressed on its own.
"""

from collections.abc import Iterator
from itertools import chain, compress

import msgspec
import numpy as np
import zstandard
from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.samples import Block, Column

_CHUNK_VERSION = 1


class _Header(Struct, array_like=True):
    outline: Block  # with empty columns
    counts: list[int]  # of known values, for each column in order
    masks: dict[int, bytes]  # 1 where a value is known, for the columns that have unknown ones
    firsts: list[int]
    least_steps: list[int]
    divisors: list[int]


def encode_chunk(block: Block) -> bytes:
    columns = list(_columns(block))
    masks = {index: bytes([value is not None for value in own]) for index, own in enumerate(columns) if None in own}
    known = [list(compress(own, masks[index])) if index in masks else own for index, own in enumerate(columns)]
    counts = np.array([len(own) for own in known])
    values = np.fromiter(chain.from_iterable(known), np.int64, counts.sum())
    starts = (np.cumsum(counts) - counts)[counts > 0]
    lengths = counts[counts > 0]

    steps = np.diff(values, prepend=0)
    steps[starts] = np.iinfo(np.int64).max
    least_steps = np.where(lengths > 1, np.minimum.reduceat(steps, starts), 0)
    # Unsigned, the difference of two steps always fits.
    above = (steps - np.repeat(least_steps, lengths)).view(np.uint64)
    above[starts] = 0
    divisors = np.maximum(np.gcd.reduceat(above, starts), np.uint64(1))
    planes = (above // np.repeat(divisors, lengths)).astype("<u8").view(np.uint8).reshape(-1, 8).T

    outline = [replace(series, columns={name: [] for name in series.columns}) for series in block.series]
    header = _Header(
        replace(block, times_ms=[], uptimes_ms=[], series=outline),
        counts.tolist(),
        masks,
        values[starts].tolist(),
        least_steps.tolist(),
        divisors.tolist(),
    )
    compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
    parts = [msgspec.msgpack.encode(header), *(plane.tobytes() if plane.any() else b"" for plane in planes)]
    return bytes([_CHUNK_VERSION]) + msgspec.msgpack.encode([part and compressor.compress(part) for part in parts])


def decode_chunk(data: bytes) -> Block:
    decompressor = zstandard.ZstdDecompressor()
    packed, *planes = (part and decompressor.decompress(part) for part in msgspec.msgpack.decode(data[1:]))
    header = msgspec.msgpack.decode(packed, type=_Header)
    lengths = np.array([count for count in header.counts if count])
    starts = np.cumsum(lengths) - lengths

    above = np.zeros((lengths.sum(), 8), np.uint8)
    for index, plane in enumerate(planes):
        if plane:
            above[:, index] = np.frombuffer(plane, np.uint8)
    divisors = np.repeat(np.array(header.divisors, np.uint64), lengths)
    steps = (above.view("<u8").ravel() * divisors).view(np.int64) + np.repeat(np.array(header.least_steps), lengths)
    steps[starts] = 0
    sums = np.cumsum(steps)
    values = (sums + np.repeat(np.array(header.firsts) - sums[starts], lengths)).tolist()

    position = 0
    for index, (column, count) in enumerate(zip(_columns(header.outline), header.counts)):
        own = values[position : position + count]
        position += count
        if index in header.masks:
            remaining = iter(own)
            own = [next(remaining) if is_known else None for is_known in header.masks[index]]
        column += own
    return header.outline


def _columns(block: Block) -> Iterator[Column]:
    yield block.times_ms  # type: ignore[misc]
    yield block.uptimes_ms  # type: ignore[misc]
    for series in block.series:
        yield from series.columns.values()
