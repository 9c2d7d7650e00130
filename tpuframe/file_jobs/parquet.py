"""The columns of a job's Parquet output.

A column that came from Parquet or Arrow is copied with its type. Any other column takes the type
of its values, which may widen from part to part: from null to anything, or from integer to float.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tpuframe.data.records.record import TypedRow
from tpuframe.errors import DataError, UserError

_ROWS_CHECKED_AT_ONCE = 4096


class Columns:
    """The schema of all parts so far. `parts` gives the content of those that are stored."""

    def __init__(self, out: str, parts: Callable[[], Iterable[bytes]]) -> None:
        self._out, self._parts = out, parts
        self._schema: pa.Schema | None = None

    def include(self, part: bytes) -> None:
        # The schema as it is read back, so that a resumed job writes the same bytes.
        self._schema = _widened(self._out, self._schema, pq.read_schema(pa.BufferReader(part)))

    def encode(self, rows: Sequence[Mapping[str, Any]]) -> bytes:
        """The next part. Raises now, and not after the last part, if the parts cannot be joined."""
        part, before = _as_parquet(self._out, _table_of(self._out, rows)), self._schema
        self.include(part)
        for content in itertools.chain([part], () if self._schema == before else self._parts()):
            _fitted(self._out, _read(content), self._schema)
        return part

    def join(self, into: IO[bytes]) -> None:
        schema = pa.schema([]) if self._schema is None else self._schema
        with pq.ParquetWriter(into, schema) as writer:
            for content in self._parts():
                writer.write_table(_fitted(self._out, _read(content), schema))


def check_columns(out: str, read: Callable[[], Iterable[Mapping[str, Any]]]) -> None:
    """Raises if the values of some field of the records have no one type."""

    def tables() -> Iterator[pa.Table]:
        # Typed files need no check, and a bad record is for the job to report when it gets there.
        rows = itertools.takewhile(lambda row: not isinstance(row, TypedRow), read())
        with contextlib.suppress(DataError):
            while some := list(itertools.islice(rows, _ROWS_CHECKED_AT_ONCE)):
                yield _table_of(out, some)

    schema, has_widened = None, False
    for table in tables():
        has_widened = has_widened or (schema is not None and schema != table.schema)
        schema = _widened(out, schema, table.schema)
    if schema is not None:
        _as_parquet(out, schema.empty_table())
    for table in tables() if has_widened else ():
        _fitted(out, table, schema)


def _table_of(out: str, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    tables = []
    for _, group in itertools.groupby(rows, lambda row: id(getattr(row, "batch", None))):
        run = list(group)
        table = _copied(run) if isinstance(run[0], TypedRow) else pa.table({})  # type: ignore[arg-type]
        fields, columns = [], []
        for name in dict.fromkeys(name for row in run for name in row):
            is_copied = name in table.column_names
            columns.append(table[name] if is_copied else _guessed(out, name, run))
            fields.append(table.field(name) if is_copied else pa.field(name, columns[-1].type))
        tables.append(pa.table(columns, pa.schema(fields, table.schema.metadata)))
    schema = None
    for table in tables:
        schema = _widened(out, schema, table.schema)
    return pa.concat_tables([_fitted(out, table, schema) for table in tables]).combine_chunks()


def _copied(rows: Sequence[TypedRow]) -> pa.Table:
    """The typed values of some rows of one batch."""
    batch, renamed = rows[0].batch, rows[0].renamed
    table = pa.Table.from_batches([batch.slice(row.index, 1) for row in rows])
    names = [renamed.get(name, name) for name in table.column_names]
    return table.rename_columns(names).replace_schema_metadata(batch.schema.metadata)


def _guessed(out: str, name: str, rows: Sequence[Mapping[str, Any]]) -> pa.Array:
    values: list[Any] = [row.get(name) for row in rows]
    with _holding(out, name):
        return pa.array([list(x) if getattr(x, "ndim", 0) > 1 else x for x in values])


def _widened(out: str, schema: pa.Schema | None, other: pa.Schema) -> pa.Schema:
    if schema is None or schema == other:
        return other if schema is None else schema
    fields = {}
    for name in dict.fromkeys([*schema.names, *other.names]):
        # A column that one side lacks is null there.
        each = [
            x.field(name) if name in x.names else pa.field(name, pa.null()) for x in (schema, other)
        ]
        with _holding(out, name):
            both = pa.unify_schemas([pa.schema([x]) for x in each], promote_options="permissive")
        fields[name] = both.field(0)
    return pa.schema(fields.values(), schema.metadata)


def _fitted(out: str, table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
            continue
        with _holding(out, field.name):
            columns.append(_cast(table[field.name], field.type))
    return pa.table(columns, schema)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> Any:
    if column.type == kind:
        return column
    try:
        return column.cast(kind)
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError):
        # Older versions of Arrow cannot cast an object to one with more keys.
        return pa.array(column.to_pylist(), kind)


def _as_parquet(out: str, table: pa.Table) -> bytes:
    buffer = io.BytesIO()
    try:
        pq.write_table(table, buffer)
    except pa.ArrowException as error:
        raise UserError(f"{out}: {error}; write a .jsonl instead.") from None
    return buffer.getvalue()


def _read(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read()


@contextlib.contextmanager
def _holding(out: str, name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        cause = f"Parquet cannot hold the values of {name!r} in one column ({error})"
        raise UserError(f"{out}: {cause}; write a .jsonl instead.") from None
