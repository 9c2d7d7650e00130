"""Finds the data files behind paths, folders and globs: local, on Cloud Storage or on the hub."""

import dataclasses
import functools
import glob
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tpuframe import storage
from tpuframe.data.config import DataConfig, source_entries
from tpuframe.data.records.aligned import is_side_of_a_pair
from tpuframe.data.records.beir import BeirFolder
from tpuframe.data.records.cards import CARDS, DATASET_DICT, declared_subsets
from tpuframe.data.records.files import HUB, DataFile, filesystem, reading, stat_file, version_of
from tpuframe.data.records.formats import format_by_name, format_of, is_bare_shard
from tpuframe.data.records.splits import (
    SPLIT_WORDS,
    Choice,
    choose_split,
    split_words,
    subsets_by_name,
)
from tpuframe.errors import DataError, first_few, suggestion

logger = logging.getLogger(__name__)

#: Files by their path.
Found = dict[str, DataFile]

# What people and libraries keep beside their data.
_COMPANION = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|changelog|citation)([-_.][\w.-]*)?\.(txt|md|rst)"
    r"|readme|licen[cs]e|copying|notice|(config|dataset_infos?|dataset_dict)\.json"
    r"|cache-[0-9a-f]{16}.*|[^/]*\.labels\.txt)$",
    re.IGNORECASE,
)
_BESIDE_DATASET_INFO = ("state.json", "features.json", "metadata.json")


def find_files(patterns: Sequence[str], config: DataConfig, split: str | None) -> list[DataFile]:
    """The files that paths, folders and globs stand for, in an order that every host shares.

    `split` is what to take from a folder: `train`, `eval` or another split's name, which may follow
    a subset's name and a slash. None takes every file.
    """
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
        beir = BeirFolder.named_by(str(path))
        return _in_folder(str(beir.qrels if beir else path), config, split)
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


def folder_files(folder: str) -> Found:
    """Everything in a folder, by relative path."""
    matches = _matches(f"{glob.escape(folder)}/**") | _matches(f"{glob.escape(folder)}/{CARDS[0]}")
    return {name.removeprefix(folder).lstrip("/"): file for name, file in matches.items()}


def _in_folder(folder: str, config: DataConfig, split: str | None) -> Found:
    files = folder_files(folder)
    visible = sorted(name for name in files if not re.search("(^|/)[._]", name))
    names = [name for name in visible if _is_data(name, files, config)]
    names = taken = names or [name for name in visible if is_side_of_a_pair(name, config)]
    if split and config.reader_version > 1:
        choice = _choose(folder, files, names, config, split)
        _log_choice(folder, choice, names, split.rpartition("/")[2])
        taken = choice.names
    if not taken:
        remedy = (
            f", only {first_few(visible)}. For other extensions, set data.format. For line-aligned "
            "files such as train.en and train.de, set data.input_field=en data.target_field=de"
        )
        raise DataError(
            f"the folder {folder} holds no data file (.txt, .jsonl, .csv, .tsv, .parquet, .arrow, "
            f".tfrecord or .array_record){remedy if visible else ''}"
        )
    if others := set(visible).difference(names, taken):
        is_expected = all(_is_companion(name, files) for name in others)
        remedy = "" if is_expected else ". To read them, name them or set data.format"
        message = f"{folder}: leaving out {first_few(others)}{remedy}"
        _log_once(logging.INFO if is_expected else logging.WARNING, message)
    return {files[name].path: files[name] for name in taken}


def _choose(folder: str, files: Found, names: list[str], config: DataConfig, split: str) -> Choice:
    own_subset, _, wanted = split.rpartition("/")
    subset = own_subset or config.subset
    subsets = declared_subsets(folder, files, names)
    inside = [name for name in names if subset and name.startswith(f"{subset}/")]
    names = names if subsets else inside or names
    subsets = subsets or subsets_by_name(folder, names)
    if subset and not inside and subset not in subsets and len(subsets) < 2:
        # The key may be meant for another folder of the run.
        _log_once(logging.WARNING, f"{folder} has no subset {subset!r}, so that is not applied")
    if wanted not in SPLIT_WORDS and not any(wanted in x.splits for x in subsets.values()):
        # A split of the user's own naming: the files that have that word in their path.
        word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", re.IGNORECASE)
        if chosen := list(filter(word.search, names)):
            return Choice(chosen, wanted)
        if names and not subsets:
            raise DataError(f"{folder} has no {wanted} split; it holds no splits. Use a glob")
    if not subsets:
        return Choice(names, None)
    strict = DATASET_DICT in files or (wanted == "eval" and _is_trained_on(folder, config))
    return choose_split(folder, subsets, wanted, subset, strict=strict)


def _is_trained_on(folder: str, config: DataConfig) -> bool:
    paths = [path for entry in source_entries(config.train or ()) for path in entry.paths]
    return any(folder == (x.rstrip("/") if "://" in x else str(storage.to_path(x))) for x in paths)


def _log_choice(folder: str, choice: Choice, names: list[str], wanted: str) -> None:
    if choice.split:
        of = f" of the subset {choice.subset}" if choice.subset else ""
        rest = first_few(set(names) - set(choice.names))
        taken = f"the {choice.split} split{of}, {first_few(choice.names)}"
        _log_once(logging.INFO, f"{folder}: taking {taken}" + (f"; not {rest}" if rest else ""))
    is_training = SPLIT_WORDS.get(wanted) == "train"
    foreign = [
        name
        for name in choice.names
        if any((split == "train") != is_training for split in split_words(choice.split or name))
    ]
    if foreign and wanted in SPLIT_WORDS:
        _log_once(logging.WARNING, f"{folder}: its {wanted} data includes {first_few(foreign)}")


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


@functools.lru_cache(maxsize=256)  # A run lists the same folder several times.
def _log_once(level: int, message: str) -> None:
    logger.log(level, "%s", message)
