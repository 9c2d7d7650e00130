"""The subsets and splits that a data set declares: in its card, or in `dataset_dict.json`."""

import contextlib
import io
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fsspec.utils import glob_translate
from ruamel import yaml

from tpuframe.charsets import detect_charset
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.splits import WHOLE_FOLDER, Subset, subsets_by_name
from tpuframe.errors import DataError

#: What `save_to_disk` writes beside the folders of the splits.
DATASET_DICT = "dataset_dict.json"
#: The first of these files that has `configs` is the card.
CARDS = (".huggingface.yaml", "README.md")

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_CONFIGS = re.compile(r"""\bconfigs["']?\s*:""")


def declared_subsets(
    folder: str, files: Mapping[str, DataFile], names: Sequence[str]
) -> dict[str, Subset]:
    """`files` is all that the folder holds, by relative path, and `names` are its data files."""
    if DATASET_DICT in files:
        with _understanding(files[DATASET_DICT]):
            listed = json.loads(_text_of(files[DATASET_DICT]))["splits"]
        splits = {x: [name for name in names if name.startswith(f"{x}/")] for x in listed}
        if splits := {split: own for split, own in splits.items() if own}:
            return {WHOLE_FOLDER: Subset(splits)}
    for card in (files[name] for name in CARDS if name in files):
        with _understanding(card):
            if configs := _configs_in(card):
                return {str(x["config_name"]): _subset(folder, x, files, names) for x in configs}
    return {}


def _configs_in(card: DataFile) -> list[dict[str, Any]]:
    text = _text_of(card)
    if card.path.endswith(".md"):
        text = front[1] if (front := _FRONT_MATTER.match(text)) else ""
    if not _CONFIGS.search(text):
        return []
    configs = yaml.YAML(typ="safe").load(text).get("configs") or []
    # Old cards list only names here, which say nothing about files.
    return [config for config in configs if not isinstance(config, str)]


def _subset(
    folder: str, config: Mapping[str, Any], files: Mapping[str, DataFile], names: Sequence[str]
) -> Subset:
    base = config.get("data_dir") or "."
    subset = Subset(is_default=bool(config.get("default")) or config["config_name"] == "default")
    if (listed := config.get("data_files")) is None:
        # The names within the subset's folder decide, as if it were a data set of its own.
        start = "" if (base := posixpath.normpath(str(base))) == "." else f"{base}/"
        inside = [name.removeprefix(start) for name in names if name.startswith(start)]
        for part in subsets_by_name(folder, inside).values() or [Subset({"train": inside})]:
            for split, own in part.splits.items():
                subset.splits.setdefault(split, []).extend(start + name for name in own)
        subset.missing = {} if inside else {"train": [f"{start}**"]}
        return subset

    has_splits = isinstance(listed, list) and any(isinstance(entry, dict) for entry in listed)
    for entry in listed if has_splits else [{"split": "train", "path": listed}]:
        split, paths = str(entry["split"]), entry["path"]
        patterns = [paths] if isinstance(paths, str) else paths
        patterns = [posixpath.normpath(f"{base}/{pattern}") for pattern in patterns]
        matches = {pattern: _matching(pattern, files, names) for pattern in patterns}
        subset.splits[split] = sorted({name for found in matches.values() for name in found})
        subset.missing[split] = [pattern for pattern, found in matches.items() if not found]
    return subset


def _matching(pattern: str, files: Mapping[str, DataFile], names: Sequence[str]) -> list[str]:
    """A file that the card names outright is data, whatever its extension."""
    if pattern in files:
        return [pattern]
    return list(filter(re.compile(glob_translate(pattern)).match, names))


def _text_of(file: DataFile) -> str:
    with file.open() as stream:
        content = stream.read()
    text = io.TextIOWrapper(io.BytesIO(content), detect_charset(content) or "utf-8", "replace")
    return text.read().removeprefix("\ufeff")


@contextlib.contextmanager
def _understanding(file: DataFile) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise DataError(
            f"{file.path} says which files make which split, but cannot be understood ({cause}). "
            "Correct it, or name the data files with a glob"
        ) from error
