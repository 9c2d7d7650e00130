"""The Parquet files in a run's `catalogue/`, each with its format version in its notes.

- `items.parquet`, version 1: the id of each row of the table.
- `users.parquet`, version 2: each user's items, their times, and which of them an earlier run had
  learned. Version 1 has only the items.
- `vectors.parquet` and `components.parquet`, version 1: see `ItemVectors`.
"""

import io
import json
from collections.abc import Mapping
from typing import Any

import pyarrow
import pyarrow.parquet
from etils import epath

from tpuframe.errors import UserError
from tpuframe.storage import write_atomically

FOLDER = "catalogue"
REWRITE = "run the same `tpuframe train` again to rewrite it"
_FORMAT_VERSIONS = {"items": 1, "users": 2, "vectors": 1, "components": 1}


def write(folder: epath.Path, name: str, columns: Mapping[str, Any], **notes: Any) -> None:
    notes = {"format_version": _FORMAT_VERSIONS[name], **notes}
    table, content = pyarrow.table(columns, metadata={"tpuframe": json.dumps(notes)}), io.BytesIO()
    pyarrow.parquet.write_table(table, content, write_page_checksum=True, use_dictionary=False)
    folder.mkdir(exist_ok=True)
    write_atomically(folder / f"{name}.parquet", content.getvalue())


def read(folder: epath.Path, name: str) -> tuple[pyarrow.Table, dict[str, Any]]:
    """A file's table and its notes."""
    path = folder / f"{name}.parquet"
    try:
        content = pyarrow.BufferReader(path.read_bytes())
        table = pyarrow.parquet.ParquetFile(content, page_checksum_verification=True).read()
        notes = json.loads(table.schema.metadata[b"tpuframe"])
        version = notes["format_version"]
    except (OSError, pyarrow.ArrowException, KeyError, TypeError) as error:
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise  # The disk or the network has failed, not the file.
        raise CatalogueError(f"{path} is missing or corrupt ({error}); {REWRITE}.") from None
    if version > _FORMAT_VERSIONS[name]:
        raise UserError(f"{path} has format version {version}; upgrade tpuframe to read it.")
    return table, notes


class CatalogueError(UserError):
    """A catalogue is lost, damaged, or not that of its run's checkpoint."""
