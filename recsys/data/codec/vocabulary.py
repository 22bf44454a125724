"""Texts to dense codes and back, through a hash table that works as well from a memory map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from recsys.data.store import Array, offsets_of
from recsys.ops.compiling import compiled

Packed = tuple[Array, Array]  # texts as [n + 1] int64 offsets into UTF-8 bytes
PARTS = ("offsets", "text", "table")  # the arrays of a vocabulary
_AHEAD = 256  # texts whose places are read into the cache together


@compiled()
def _hash(offsets: Array, text: Array, seed: int, out: Array) -> None:
    # FNV-1a, then a finalizer. Datasets depend on these values; Polars' change between versions.
    for i in range(len(out)):
        h = np.uint64(0xCBF29CE484222325) + np.uint64(seed)
        for j in range(offsets[i], offsets[i + 1]):
            h = (h ^ np.uint64(text[j])) * np.uint64(0x100000001B3)
            h ^= h >> np.uint64(29)
        h = (h ^ (h >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
        out[i] = h ^ (h >> np.uint64(31))


@compiled()
def _find(table: Array, known: Packed, asked: Packed, hashes: Array, out: Array) -> int:
    """The result means nothing, but keeps the reading ahead from being optimised away."""
    mask, read = len(table) - 1, 0
    for i in range(len(out)):
        if i % _AHEAD == 0:  # apart from the probing, so that these cache misses overlap
            ahead = range(i, min(i + _AHEAD, len(out)))
            for j in ahead:
                out[j] = table[np.int64(hashes[j]) & mask]
            for j in ahead:
                read += known[0][out[j]]
            for j in ahead:
                read += known[1][known[0][out[j]]] if out[j] else 0
        slot, code = np.int64(hashes[i]) & mask, out[i]
        start, length = asked[0][i], asked[0][i + 1] - asked[0][i]
        while code:
            at, same = known[0][code], 0
            if known[0][code + 1] - at == length:
                while same < length and known[1][at + same] == asked[1][start + same]:
                    same += 1
                if same == length:
                    break
            slot = (slot + 1) & mask
            code = table[slot]
        out[i] = code
    return read


@compiled()
def _insert(table: Array, hashes: Array, first_code: int) -> None:
    mask = len(table) - 1
    for i in range(len(hashes)):
        slot = np.int64(hashes[i]) & mask
        while table[slot]:
            slot = (slot + 1) & mask
        table[slot] = first_code + i


@compiled()
def _gather(text: Array, starts: Array, offsets: Array, out: Array) -> None:
    for i in range(len(starts)):
        for j in range(offsets[i + 1] - offsets[i]):
            out[offsets[i] + j] = text[starts[i] + j]


def _frozen(array: Array) -> Array:
    """A read-only view, so that Numba compiles once for mapped arrays and fresh ones."""
    view = array.view()
    view.flags.writeable = False
    return view


def pack(texts: pl.Series | Sequence[str | int]) -> Packed:
    """A null becomes the empty text, which no vocabulary holds."""
    if isinstance(texts, pl.Series):
        arrow = texts.fill_null("").rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
        _, offsets, text = arrow.buffers()
        bounds = np.frombuffer(offsets, np.int64)[arrow.offset : arrow.offset + len(arrow) + 1]
        return _frozen(bounds), _frozen(np.frombuffer(text or b"", np.uint8))
    parts: Sequence[Any] = texts
    try:
        joined = "".join(parts).encode("ascii")  # a byte a character, as in most ids
    except (TypeError, UnicodeError):
        parts = [str(text).encode(errors="surrogatepass") for text in texts]
        joined = b"".join(parts)
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    return _frozen(offsets_of(lengths)), np.frombuffer(joined, np.uint8)


def hash_texts(packed: Packed, seed: int = 0) -> Array:
    """[n] uint64, the same on every machine and in every version."""
    hashes = np.empty(len(packed[0]) - 1, np.uint64)
    _hash(_frozen(packed[0]), _frozen(packed[1]), seed, hashes)
    return hashes


def _table(hashes: Array) -> Array:
    """An open-addressing table, at most half full, of the codes 1, 2, ..."""
    table = np.zeros(2 << len(hashes).bit_length(), np.int32)
    _insert(table, hashes, 1)
    return table


@dataclass(frozen=True)
class Vocabulary:
    """Code 0 is the unknown text. An integer id is its decimal text: 7 is "7", but not "007"."""

    offsets: Array  # [size + 1] int64
    text: Array  # uint8
    table: Array  # [a power of two] int32

    @classmethod
    def empty(cls) -> "Vocabulary":
        return cls(np.zeros(2, np.int64), np.zeros(0, np.uint8), np.zeros(2, np.int32))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def encode(self, ids: pl.Series | Sequence[str | int]) -> Array:
        """[n] int32 codes, 0 for an unknown id."""
        asked = pack(ids)
        codes = np.empty(len(ids), np.int32)
        known = _frozen(self.offsets), _frozen(self.text)
        _find(_frozen(self.table), known, asked, hash_texts(asked), codes)
        return codes

    def texts(self, codes: Array) -> pl.Series:
        buffers = map(pa.py_buffer, self.packed(codes))
        return pl.Series(pa.LargeStringArray.from_buffers(len(codes), *buffers))

    def packed(self, codes: Array) -> Packed:
        """Not by Arrow's `take`, which imports pandas."""
        starts = self.offsets[:-1][codes]
        offsets = offsets_of(self.offsets[1:][codes] - starts)
        text = np.empty(offsets[-1], np.uint8)
        _gather(_frozen(self.text), starts, offsets, text)
        return offsets, text

    def hashes(self) -> Array:
        return hash_texts((self.offsets, self.text))


def _extended(buffer: Array, used: int, more: Array) -> Array:
    """`buffer[:used]` and then `more`, in place if it has room: growth is geometric."""
    if used + len(more) > len(buffer) or not buffer.flags.writeable:
        grown = np.empty(2 * (used + len(more)), buffer.dtype)
        grown[:used] = buffer[:used]
        buffer = grown
    buffer[used : used + len(more)] = more
    return buffer


class VocabularyBuilder:
    """Gives provisional codes to texts as they come, after those of `base`, which keep theirs."""

    def __init__(self, base: Vocabulary | None = None) -> None:
        self.base = base or Vocabulary.empty()
        self.size = len(self.base)
        self._offsets, self._text = _frozen(self.base.offsets), _frozen(self.base.text)
        self._table = self.base.table.copy()
        self._hashes = self.base.hashes()

    @property
    def current(self) -> Vocabulary:
        offsets = self._offsets[: self.size + 1]
        return Vocabulary(offsets, self._text[: offsets[-1]], self._table)

    @property
    def hashes(self) -> Array:
        return self._hashes[: self.size]

    def add(self, texts: pl.Series) -> Array:
        """[n] int32 provisional codes; 0 for a null or empty text."""
        codes = self.current.encode(texts)
        unknown = np.flatnonzero(codes == 0)
        missed = texts.gather(unknown)
        new = missed.filter(missed != "").unique()
        if len(new):
            self._append(new)
            codes[unknown] = self.current.encode(missed)
        return codes

    def _append(self, new: pl.Series) -> None:
        offsets, text = packed = pack(new)
        hashes, first, used = hash_texts(packed), self.size, self._offsets[self.size]
        self._offsets = _extended(self._offsets, first + 1, offsets[1:] - offsets[0] + used)
        self._text = _extended(self._text, used, text[offsets[0] : offsets[-1]])
        self._hashes = _extended(self._hashes, first, hashes)
        self.size += len(new)
        if 2 * self.size > len(self._table):
            self._table = _table(self.hashes[1:])
        else:
            _insert(self._table, hashes, first)

    def finish(self, keep: Array | None = None) -> tuple[Vocabulary, Array]:
        """The vocabulary, and the final code of each provisional one (0 if it is not kept).

        New texts stand in the order of their hashes, which the order of a log cannot change.
        """
        old = len(self.base)
        new = np.arange(old, self.size) if keep is None else old + np.flatnonzero(keep[old:])
        order = np.concatenate([np.arange(old), new[np.argsort(self.hashes[new])]])
        final = np.zeros(self.size, np.int32)
        final[order] = np.arange(len(order))
        if len(new) == 0:
            return self.base, final
        return Vocabulary(*self.current.packed(order), _table(self.hashes[order[1:]])), final
