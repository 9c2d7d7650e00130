"""Picks one split out of a folder that holds several, by the names of its files."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tpuframe.errors import DataError

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation")


class Choice(NamedTuple):
    names: list[str]
    #: The split that was taken, or None if these are all of the files.
    split: str | None


def split_of(name: str) -> str | None:
    """Goes by the first word in a relative path that names a split."""
    return next((_SPLITS[w] for w in re.findall("[a-z]+", name.lower()) if w in _SPLITS), None)


def choose_split(folder: str, names: Sequence[str], wanted: str, *, has_splits: bool) -> Choice:
    """`eval` stands for the validation split or, without one, the test split.

    Unless the folder is known to have splits, its names must show at least two.
    """
    splits = {name: split_of(name) for name in names}
    found = [split for split in splits.values() if split]
    if wanted not in _SPLITS:
        word = re.compile(rf"(?<![a-z]){re.escape(wanted)}(?![a-z])", re.IGNORECASE)
        chosen = list(filter(word.search, names))
    else:
        # If only a few of many names hold a word such as "test", they are not splits.
        if not has_splits and (len(set(found)) < 2 or 2 * len(found) < len(names)):
            return Choice(list(names), None)
        only_test = "test" in found and "validation" not in found
        wanted = "test" if wanted == "eval" and only_test else _SPLITS[wanted]
        chosen = [name for name in names if splits[name] == wanted]
    if not chosen:
        held = ", ".join(sorted(set(found))) or "no splits"
        raise DataError(
            f"{folder} has no {wanted} split; it holds {held}. Name the files with a glob, or the "
            "split as in {path: FOLDER, split: test}. data.holdout makes eval data of training data"
        )
    return Choice(chosen, wanted)


def is_from_other_split(name: str, wanted: str) -> bool:
    """Whether a file is named as training data where held-out data is wanted, or the reverse."""
    split = split_of(name)
    return split is not None and (split == "train") != (_SPLITS.get(wanted) == "train")
