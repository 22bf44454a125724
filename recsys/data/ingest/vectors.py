"""Pretrained item vectors."""

import numpy as np
import polars as pl

from recsys.data.codec import values
from recsys.data.ingest.metadata import OWNER
from recsys.data.ingest.reading import ROW, Reader
from recsys.data.store import Array
from recsys.errors import UserError


def vector_column(table: pl.DataFrame) -> str | None:
    """The first column that holds lists of floats, typed or written as `[0.1, -0.2]`."""
    for name, dtype in table.schema.items():
        if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_float():
            return name
        if dtype == pl.String and len(cells := table[name].drop_nulls().head(100)):
            is_vector = cells.str.contains(r"^\[[-+\d.eE,\s]*\]$").all()
            if is_vector and cells.str.contains(r"\.\d*[1-9]").any():
                return name
    return None


def read_vectors(table: pl.DataFrame, reader: Reader, size: int, earlier: Array | None) -> Array:
    """[size, width] float32, from a list column, or else from every column in order."""
    name = vector_column(table)
    if name is None:
        cells = [values.as_numbers(column) for column in table.drop(OWNER, ROW)]
        if not cells:
            raise UserError("the item vectors have no column but item_id")
        lists = pl.select(pl.concat_list(cells)).to_series()
    else:
        table = table.drop_nulls(name)
        lists = table[name]
        if lists.dtype == pl.String:
            lists = lists.str.extract_all(r"[^\s,\[\]]+")
    lists = lists.cast(pl.List(pl.Float32), strict=False)
    widths = lists.list.len().to_numpy()
    width = earlier.shape[1] if earlier is not None else int(widths.max(initial=0))
    if len(wrong := np.flatnonzero(widths != width)):
        place = reader.place(table[ROW][int(wrong[0])])
        raise UserError(f"{place}: this vector has {widths[wrong[0]]} numbers, others {width}")
    given = lists.explode().to_numpy().reshape(len(lists), width)
    if len(wrong := np.flatnonzero(~np.isfinite(given).all(axis=1))):
        place = reader.place(table[ROW][int(wrong[0])])
        raise UserError(f"{place}: this vector has a value that is not a finite number")
    vectors = np.zeros((size, width), np.float32)
    if earlier is not None:
        vectors[: len(earlier)] = earlier
    vectors[table[OWNER].to_numpy()] = given
    vectors[0] = 0
    return vectors
