"""Chooses one split of a folder, by the rule of the `datasets` library.

The data set's card decides if there is one, then the names of shards, then words in the paths.
Where `datasets` would merge subsets, put one file in two splits or drop most of a folder, this
module refuses, and asks the user to say what is meant. Paths here are relative to the folder.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpuframe.errors import DataError, first_few

#: The words that name a split, and the split that each one stands for.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
#: A folder that holds no subsets has only this one.
WHOLE_FOLDER = ""

_SHARD = re.compile(r"(?:(.*)/)?([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SHARDS_FOLDER = "data"
# Among this many files, a few that mention "test" or "train" are documents about those things.
_FILES_OF_A_CORPUS = 20
_NAME_THE_FILES = "Name the files that you want, as a file, a list or a glob"


@dataclass
class Subset:
    """A part of a data set that has splits of its own. `datasets` calls it a config."""

    #: The files of each split, by the split's name.
    splits: dict[str, list[str]] = field(default_factory=dict)
    is_default: bool = False
    #: For a split that a card declares, the paths and patterns for which there is no file.
    missing: dict[str, list[str]] = field(default_factory=dict)


class Choice(NamedTuple):
    names: list[str]
    #: The split that was taken, or None if the folder has no splits.
    split: str | None
    subset: str = WHOLE_FOLDER


def split_words(text: str) -> list[str]:
    """The splits that a path mentions, in order."""
    return [SPLIT_WORDS[x] for x in re.findall("[a-z]+", text.lower()) if x in SPLIT_WORDS]


def subsets_by_name(folder: str, names: Sequence[str]) -> dict[str, Subset]:
    """The subsets and splits that the paths alone show. There are none if no path names a split."""
    if not names:
        return {}
    shards = {name: match for name in names if (match := _SHARD.fullmatch(name))}
    # This is the layout of `push_to_hub`, in which any name before the shard number is a split.
    pushed = {name: match[2] for name, match in shards.items() if match[1] == _SHARDS_FOLDER}
    if pushed:
        return {WHOLE_FOLDER: Subset(_grouped(pushed.items()))}

    places = _places_by_words(names)
    # Beside shards that are called just `train` or `test`, other shards' names are splits too.
    has_split_shards = {match[1] for match in shards.values() if match[2] in SPLIT_WORDS}
    for name, match in shards.items():
        is_in_split_folder = name in places and places[name].is_in_folder
        if match[1] in has_split_shards and not is_in_split_folder:
            places[name] = _Place(match[1] or "", (match[2],), False)

    if 2 * len(places) < len(names):
        is_corpus = len(names) >= _FILES_OF_A_CORPUS and 10 * len(places) <= len(names)
        if not places or (is_corpus and not any(map(_is_named_for_its_split, places))):
            return {}
        raise DataError(
            f"{folder}: it is not clear whether this folder has splits. {first_few(places)} "
            f"seem to name one, but {first_few(set(names) - set(places))} do not. {_NAME_THE_FILES}"
        )
    splits = {split for place in places.values() for split in place.splits}
    are_alike = len(splits) == 1 and len(places) == len(names)
    is_in_prefix = bool(split_words(os.path.commonprefix(list(names))))  # noqa: RUF071
    is_named = splits == {"train"} or any(map(_is_named_for_its_split, names))
    if are_alike and is_in_prefix and not is_named:
        return {}  # A word with which all names start, as in tweet_eval, holds nothing out.
    return _subsets_of(places)


def choose_split(
    folder: str, subsets: Mapping[str, Subset], wanted: str, subset: str | None, *, strict: bool
) -> Choice:
    """The files of one split. `eval` stands for validation or, without that, for test.

    Unless `strict`, a data set's only split is also given for `eval`, and for `train` if its name
    is not that of held-out data: `datasets` calls any lone split `train`.
    """
    subset = _choose_subset(folder, subsets, subset)
    splits, missing = subsets[subset].splits, subsets[subset].missing
    split = next((name for name in _names_for(wanted, splits) if name in splits), None)
    if split is None and len(splits) == 1 and not strict:
        (only,) = splits
        if wanted == "eval" or (wanted == "train" and set(split_words(only)) <= {"train"}):
            split = only
    if split is None:
        raise DataError(
            f"{folder} has no {'validation' if wanted == 'eval' else wanted} split; it holds "
            f"{', '.join(sorted(splits))}. Name the files with a glob, or the split as in "
            f"{{path: FOLDER, split: {max(splits)}}}. data.holdout makes eval data of training data"
        )
    if missing.get(split):
        raise DataError(
            f"{folder}: its card puts {first_few(missing[split])} in the {split} split, but there "
            f"is no such data file. Download it. Or: {_NAME_THE_FILES}"
        )
    _refuse_shared_files(folder, splits, split)
    return Choice(splits[split], split, subset)


class _Place(NamedTuple):
    """What a path says about its file."""

    #: The folders above the part of the path that names the split.
    subset: str
    splits: tuple[str, ...]
    #: A folder names the split, which outranks the file's own name.
    is_in_folder: bool


def _places_by_words(names: Sequence[str]) -> dict[str, _Place]:
    # Leave out the words with which all paths start, unless they are a split's own folder.
    shared = re.sub("[A-Za-z]*$", "", os.path.commonprefix(list(names)))  # noqa: RUF071
    is_split_folder = any(part.lower() in SPLIT_WORDS for part in shared.split("/")[:-1])
    says_more = any(split_words(name[len(shared) :]) for name in names)
    start = len(shared) if says_more and not is_split_folder else 0

    places = {}
    for name in names:
        *folders, file = (re.sub("[^/]", " ", name[:start]) + name[start:]).split("/")
        in_folders = split_words("/".join(folders))
        if splits := in_folders or split_words(file):
            depth = next(i for i, part in enumerate([*folders, file]) if split_words(part))
            subset = "/".join(name.split("/")[:depth])
            places[name] = _Place(subset, tuple(dict.fromkeys(splits)), bool(in_folders))
    return places


def _is_named_for_its_split(name: str) -> bool:
    """Whether a folder or the file is called nothing but a split, as in `test-01.csv`."""
    starts = (re.match(r"([a-z]+)([-_ ]?\d.*|\..*)?$", part) for part in name.lower().split("/"))
    return any(start and start[1] in SPLIT_WORDS for start in starts)


def _subsets_of(places: Mapping[str, _Place]) -> dict[str, Subset]:
    """Folders are subsets if the same split is in several of them."""
    in_folders = {x for place in places.values() if place.is_in_folder for x in place.splits}
    members = [
        (place.subset, name, split)
        for name, place in places.items()
        for split in place.splits
        if place.is_in_folder or split not in in_folders
    ]
    pairs = {(subset, split) for subset, _, split in members}
    if len(pairs) == len({split for _, split in pairs}):
        return {WHOLE_FOLDER: Subset(_grouped((name, split) for _, name, split in members))}
    subsets: dict[str, Subset] = {}
    for subset, name, split in members:
        own = subsets.setdefault(subset or ".", Subset(is_default=subset == "default"))
        own.splits.setdefault(split, []).append(name)
    return subsets


def _grouped(splits_of_files: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name, split in splits_of_files:
        splits.setdefault(split, []).append(name)
    return splits


def _choose_subset(folder: str, subsets: Mapping[str, Subset], named: str | None) -> str:
    if named is not None and named in subsets:
        return named
    listed = first_few(subsets, most=30)
    if named is not None and len(subsets) > 1:
        raise DataError(f"data.subset: {folder} has no subset {named!r}; it holds {listed}")
    defaults = [name for name, subset in subsets.items() if subset.is_default]
    # A download often holds only one of the subsets that its card lists.
    present = [name for name, subset in subsets.items() if any(subset.splits.values())]
    for candidates in (list(subsets), defaults if len(present) != 1 else present):
        if len(candidates) == 1:
            return candidates[0]
    example = min(present or subsets)
    raise DataError(
        f"{folder} has several subsets: {listed}. Choose one, as in data.subset={example}, or "
        f"name its own folder or files, as in {folder}/{example}"
    )


def _names_for(wanted: str, splits: Iterable[str]) -> list[str]:
    """The names under which the wanted split may stand, the best first."""
    meanings = ["validation", "test"] if wanted == "eval" else [SPLIT_WORDS.get(wanted)]
    words = [word for meaning in meanings for word, x in SPLIT_WORDS.items() if x == meaning]
    words = words if wanted == "eval" else [wanted, *words]
    return [name for word in words for name in (word, *(x for x in splits if x.lower() == word))]


def _refuse_shared_files(folder: str, splits: Mapping[str, Sequence[str]], taken: str) -> None:
    """No file may be both training data and held-out data."""
    if taken not in SPLIT_WORDS:
        return
    for other in sorted(splits.keys() & SPLIT_WORDS.keys()):
        is_opposite = (SPLIT_WORDS[other] == "train") != (SPLIT_WORDS[taken] == "train")
        if is_opposite and (shared := set(splits[other]) & set(splits[taken])):
            raise DataError(
                f"{folder}: {first_few(shared)} would be in both the {taken} and the {other} "
                f"split. {_NAME_THE_FILES}"
            )
