"""What every tokenizer shares: special tokens, sentinels and the saved form."""

import abc
import copy
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tpuframe import storage
from tpuframe.data.ragged import Ragged

DESCRIPTION_FILE = "tpuframe_tokenizer.json"
FORMAT_VERSION = 2
CHAT_TEMPLATE_FILE = "chat_template.jinja"
COMPANION_FILES = (
    *(CHAT_TEMPLATE_FILE, "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json"),
)
"""Files that decide no id, but that transformers' tokenizers and processors need in an export."""
SENTINEL_PIECE = re.compile(r"▁?<extra_id_(\d+)>")


class SpecialTokenIds(NamedTuple):
    """The special tokens that go around a text. The defaults are T5's."""

    pad_id: int = 0
    eos_id: int = 1
    start_id: int = 0
    input_start: tuple[int, ...] = ()
    input_end: tuple[int, ...] = (1,)

    @property
    def ids(self) -> set[int]:
        return {self.pad_id, self.eos_id, self.start_id, *self.input_start, *self.input_end}

    @property
    def fingerprint(self) -> str:
        """A suffix for the tokenizer's fingerprint, which is empty for T5's special tokens.

        The decoder's start id belongs to the model rather than the tokenizer, so it is left out.
        """
        framing = self._replace(start_id=0)
        return (
            ""
            if framing == SpecialTokenIds()
            else "-" + ".".join(re.findall(r"\d+", str([*framing])))
        )


class Tokenizer(abc.ABC):
    """A vocabulary and its control ids. No text ever encodes to padding, BOS or EOS."""

    pad_id = 0
    eos_id = 1
    #: -1 if there is none.
    unk_id = 2
    #: The decoder's first input.
    start_id = 0
    #: The ids other than EOS at which the model stops, such as the end of a turn.
    stop_ids: tuple[int, ...] = ()
    #: The ids that go before and after an input.
    input_start: tuple[int, ...] = ()
    input_end: tuple[int, ...] = (1,)
    #: How EOS is spelled. Typed in a text, it is plain characters.
    eos_token = "</s>"
    kind: str
    #: The number of ids, sentinels included. A model may have spare rows beyond it.
    vocab_size: int
    num_sentinels: int
    #: Equal for two tokenizers that give the same ids.
    fingerprint: str
    #: The files that it came in, by name, which a run keeps and an export carries.
    files: Mapping[str, bytes] = {}

    def __init__(self, sentinel_ids: Sequence[int]) -> None:
        self._sentinel_ids = list(sentinel_ids)
        self.num_sentinels = len(sentinel_ids)

    @property
    def controls(self) -> SpecialTokenIds:
        return SpecialTokenIds(*(getattr(self, name) for name in SpecialTokenIds._fields))

    @property
    def target_start(self) -> tuple[int, ...]:
        """The ids before a target, which ends in EOS. A BOS that starts the decoder is not one."""
        return tuple(i for i in self.input_start if i != self.start_id)

    def starting_at(self, start_id: int) -> Self:
        """This tokenizer, for a model whose decoder starts with that id."""
        other = copy.copy(self)
        other.start_id = start_id
        return other

    def stopping_at(self, stop_ids: Sequence[int]) -> Self:
        """This tokenizer, for a model whose outputs may also end with one of those ids."""
        if tuple(stop_ids) == self.stop_ids:
            return self
        other = copy.copy(self)
        other.stop_ids = tuple(stop_ids)
        return other

    def with_companions(self, files: Mapping[str, bytes]) -> Self:
        """This tokenizer, carrying those of the files that are `COMPANION_FILES`."""
        if not (companions := {name: files[name] for name in COMPANION_FILES if name in files}):
            return self
        other = copy.copy(self)
        other.files = {**self.files, **companions}
        return other

    @cached_property
    def special_names(self) -> dict[int, str]:
        """By id, how a text spells each sentinel and special token that is no control id."""
        return {i: name for name, i in self._markers.items()}

    def sentinel_id(self, n: int) -> int:
        """The id of `<extra_id_N>`."""
        if not 0 <= n < self.num_sentinels:
            raise ValueError(f"there is no sentinel {n}; the tokenizer has {self.num_sentinels}")
        return self._sentinel_ids[n]

    @abc.abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of an entry of the vocabulary, or None if there is no such entry."""

    def encode(self, text: str, *, sentinels: bool = False) -> np.ndarray:
        """The int32 ids of a text, without EOS. `sentinels` reads `<extra_id_N>` as its id."""
        return self.encode_many([text], sentinels=sentinels).values

    def encode_many(
        self, texts: Sequence[str], *, sentinels: bool = False, threads: int = 1
    ) -> Ragged:
        """`encode` for many texts at once, which is much faster for short ones."""
        if sentinels and any(map(self._marker_pattern.search, texts)):
            return self._encode_marked(texts, threads)
        return self._encode(texts, threads)

    def decode(self, ids: Iterable[int] | np.ndarray, *, sentinels: bool = True) -> str:
        """The text of some ids, less control ids, a model's spare rows and a final stop token.

        Sentinels are written as `<extra_id_N>`, or dropped if `sentinels` is false.
        """
        hidden = self.controls.ids.union(() if sentinels else self._sentinel_ids)
        ids = ids.tolist() if isinstance(ids, np.ndarray) else map(int, ids)
        shown = [i for i in ids if 0 <= i < self.vocab_size and i not in hidden]
        # As in transformers, an ordinary token that stops an output, such as ".", stays in it.
        if shown and shown[-1] in self.stop_ids and shown[-1] in self.special_names:
            shown.pop()
        return self._decode(shown)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files from which `load_tokenizer(folder)` makes this tokenizer again."""
        path = storage.to_path(os.fspath(folder))
        path.mkdir(parents=True, exist_ok=True)
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "files": sorted(self.files),
            "controls": self.controls._asdict(),
            **self._settings(),
        }
        for name, content in self.files.items():
            storage.write_atomically(path / name, content)
        storage.write_atomically(path / DESCRIPTION_FILE, json.dumps(description))

    @cached_property
    def _markers(self) -> dict[str, int]:
        """The tokens that a pair may spell out, and pretraining text may not."""
        return {f"<extra_id_{n}>": i for n, i in enumerate(self._sentinel_ids)}

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return any_of(self._markers)

    def _encode_marked(self, texts: Sequence[str], threads: int) -> Ragged:
        each = []
        for text in texts:
            parts = self._marker_pattern.split(text)
            between = self._encode(parts[::2], 1)
            ids = [self._markers[name] for name in parts[1::2]]
            each.append(np.insert(between.values, between.offsets[1:-1], ids))
        return Ragged.from_lengths(np.concatenate(each), [len(ids) for ids in each])

    def _settings(self) -> dict[str, Any]:
        """What the saved description holds for this kind."""
        return {}

    @abc.abstractmethod
    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        """Encodes plain texts, in which nothing is special."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str:
        """Decodes ids among which there is no control id."""


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the tokens, as its one group."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def as_ragged(each: Sequence[Sequence[int]]) -> Ragged:
    values = np.fromiter(itertools.chain.from_iterable(each), np.int32)
    return Ragged.from_lengths(values, [len(ids) for ids in each])
