"""Finds the data files behind paths, folders and globs: local, on Cloud Storage or on the hub."""

import dataclasses
import functools
import glob
import logging
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tpuframe import storage
from tpuframe.data.config import DataConfig
from tpuframe.data.records.files import HUB, DataFile, filesystem, reading, stat_file, version_of
from tpuframe.data.records.formats import format_by_name, format_of, is_bare_shard
from tpuframe.data.records.splits import choose_split, is_from_other_split
from tpuframe.errors import DataError, suggestion

logger = logging.getLogger(__name__)

#: Files by their path.
Found = dict[str, DataFile]

# What people and libraries keep beside their data.
_COMPANION = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|changelog|citation)([-_.][\w.-]*)?\.(txt|md|rst)"
    r"|readme|licen[cs]e|copying|notice|(dataset_infos?|dataset_dict)\.json|cache-[0-9a-f]{16}.*"
    r"|[^/]*\.labels\.txt)$",
    re.IGNORECASE,
)
_BESIDE_DATASET_INFO = ("state.json", "features.json", "metadata.json")
_NAMED = 5


def find_files(patterns: Sequence[str], config: DataConfig, split: str | None) -> list[DataFile]:
    """The files that paths, folders and globs stand for, in an order that every host shares."""
    found: Found = {}
    for pattern in patterns:
        found |= sorted(_expand(pattern, config, split).items())

    def with_format(file: DataFile) -> DataFile:
        named = config.format or format_of(file, config.reader_version)
        return dataclasses.replace(file, format=named)

    # Threads hide the delay of asking Cloud Storage about a thousand files.
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(with_format, found.values()))


def _expand(pattern: str, config: DataConfig, split: str | None) -> Found:
    if pattern.startswith(HUB):
        with reading(pattern):
            return _expand_on_hub(pattern.rstrip("/"), config, split)
    path = storage.to_path(pattern)
    if path.is_dir():
        return _in_folder(str(path), config, split)
    if path.exists():
        if not storage.is_remote(path) and not os.path.isfile(path):
            raise DataError(f"{pattern} is a pipe or a device; save its content to a file")
        return {str(path): stat_file(str(path))}
    if found := _matches(str(path)):
        return found
    nearby = storage.names_in(path.parent)
    raise DataError(f"no file matches {path}.{suggestion(path.name, nearby)}")


def _expand_on_hub(path: str, config: DataConfig, split: str | None) -> Found:
    try:
        if glob.has_magic(path):
            found = _matches(path)
        elif filesystem(path).info(path)["type"] == "file":
            found = {path: stat_file(path)}
        else:
            found = _in_folder(path, config, split)
            subsets = sorted({name.rpartition("/")[0].removeprefix(path) for name in found})
            if len({subset.split("/")[1] for subset in subsets if subset}) > 1 and split:
                raise DataError(
                    f"{path} has several subsets; name one, as in {path}{subsets[0]}, or use a glob"
                )
    except DataError:
        raise
    except (FileNotFoundError, NotImplementedError, ValueError):
        found = {}
    if not found:
        raise DataError(
            f"no file matches {path}. Write hf://datasets/OWNER/NAME, and then any folder, file or "
            "glob; a private data set needs HF_TOKEN"
        )
    return found


def _in_folder(folder: str, config: DataConfig, split: str | None) -> Found:
    matches = _matches(f"{glob.escape(folder)}/**").items()
    relative = {name.removeprefix(folder).lstrip("/"): file for name, file in matches}
    visible = sorted(name for name in relative if not re.search("(^|/)[._]", name))
    names = [name for name in visible if _is_data(name, relative, config)]
    if not names:
        raise DataError(
            f"the folder {folder} holds no data file (.txt, .jsonl, .csv, .tsv, .parquet, .arrow, "
            ".tfrecord or .array_record). For other extensions, set data.format"
        )
    if others := set(visible) - set(names):
        is_expected = all(_is_companion(name, relative) for name in others)
        remedy = "" if is_expected else ". To read them, name them or set data.format"
        message = f"{folder}: leaving out {_first_few(others)}{remedy}"
        _log_once(logging.INFO if is_expected else logging.WARNING, message)
    if split and config.reader_version > 1:
        every, has_splits = names, "dataset_dict.json" in relative
        names, taken = choose_split(folder, every, split, has_splits=has_splits)
        if taken:
            rest = _first_few(set(every) - set(names)) or "nothing"
            _log_once(
                logging.INFO, f"{folder}: taking the {taken} split, {_first_few(names)}; not {rest}"
            )
        elif foreign := [name for name in names if is_from_other_split(name, split)]:
            _log_once(logging.WARNING, f"{folder}: its {split} data includes {_first_few(foreign)}")
    return {relative[name].path: relative[name] for name in names}


def _is_data(name: str, siblings: Found, config: DataConfig) -> bool:
    is_known = bool(config.format or format_by_name(name, config.reader_version))
    if config.reader_version == 1:
        return is_known
    return (is_known or is_bare_shard(name)) and not _is_companion(name, siblings)


def _is_companion(name: str, siblings: Found) -> bool:
    folder, slash, own = name.rpartition("/")
    is_described = f"{folder}{slash}dataset_info.json" in siblings
    return bool(_COMPANION.search(name)) or (is_described and own in _BESIDE_DATASET_INFO)


def _matches(pattern: str) -> Found:
    scheme, is_url, _ = pattern.partition("://")
    if is_url:
        found = filesystem(pattern).glob(pattern, detail=True).items()
        files = (
            DataFile(f"{scheme}://{name.lstrip('/')}", facts["size"], "text", version_of(facts))
            for name, facts in found
            if facts["type"] == "file" and not name.endswith("/")
        )
        return {file.path: file for file in files}
    # Unlike fsspec's, this follows links to folders, and `*` passes over hidden files.
    names = glob.glob(pattern, recursive=True)
    return {name: stat_file(name) for name in names if os.path.isfile(name)}


def _first_few(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


@functools.lru_cache(maxsize=256)  # A run lists the same folder several times.
def _log_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)
