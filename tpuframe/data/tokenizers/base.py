"""What every tokenizer shares: control ids, sentinels and the saved form."""

import abc
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from tpuframe import storage
from tpuframe.data.ragged import Ragged

DESCRIPTION_FILE = "tpuframe_tokenizer.json"
FORMAT_VERSION = 1


class Tokenizer(abc.ABC):
    """A vocabulary with T5's control ids. No text ever encodes to padding or EOS."""

    pad_id = 0
    eos_id = 1
    #: -1 if there is none.
    unk_id = 2
    #: The decoder's first input.
    start_id = 0
    #: The ids that go before and after an input, and before a target, which always ends in EOS.
    input_start: tuple[int, ...] = ()
    input_end: tuple[int, ...] = (1,)
    target_start: tuple[int, ...] = ()
    #: How EOS is spelled. Typed in a text, it is plain characters.
    eos_token = "</s>"
    kind: str
    #: The number of ids, sentinels included. A model may have spare rows beyond it.
    vocab_size: int
    num_sentinels: int
    #: Equal for two tokenizers that give the same ids.
    fingerprint: str

    def __init__(self, sentinel_ids: Sequence[int]) -> None:
        self._sentinel_ids = list(sentinel_ids)
        self.num_sentinels = len(sentinel_ids)

    def sentinel_id(self, n: int) -> int:
        """The id of `<extra_id_N>`."""
        if not 0 <= n < self.num_sentinels:
            raise ValueError(f"there is no sentinel {n}; the tokenizer has {self.num_sentinels}")
        return self._sentinel_ids[n]

    def encode(self, text: str, *, sentinels: bool = False) -> np.ndarray:
        """The int32 ids of a text, without EOS. `sentinels` reads `<extra_id_N>` as its id."""
        if not sentinels:
            return self._encode([text], 1).values
        parts = self._sentinel_pattern.split(text)
        between = self._encode(parts[::2], 1)
        ids = [self._sentinel_ids[int(number)] for number in parts[1::2]]
        return np.insert(between.values, between.offsets[1:-1], ids)

    def encode_many(
        self, texts: Sequence[str], *, sentinels: bool = False, threads: int = 1
    ) -> Ragged:
        """`encode` for many texts at once, which is much faster for short ones."""
        if not (sentinels and any("<extra_id_" in text for text in texts)):
            return self._encode(texts, threads)
        each = [self.encode(text, sentinels=True) for text in texts]
        return Ragged.from_lengths(np.concatenate(each), [len(ids) for ids in each])

    def decode(self, ids: Iterable[int] | np.ndarray, *, sentinels: bool = True) -> str:
        """The text of some ids, less padding, EOS and a model's spare rows.

        Sentinels are written as `<extra_id_N>`, or dropped if `sentinels` is false.
        """
        names = self._sentinel_names
        ids = ids.tolist() if isinstance(ids, np.ndarray) else map(int, ids)
        shown = (
            i for i in ids if self.eos_id < i < self.vocab_size and (sentinels or i not in names)
        )
        parts: list[str] = []
        for is_sentinel, group in itertools.groupby(shown, names.__contains__):
            run = list(group)
            parts += [names[i] for i in run] if is_sentinel else [self._decode(run)]
        return self._join(parts)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the files from which `load_tokenizer(folder)` makes this tokenizer again."""
        path = storage.to_path(os.fspath(folder))
        path.mkdir(parents=True, exist_ok=True)
        description = json.dumps({"format_version": FORMAT_VERSION, "kind": self.kind})
        for name, content in (self._files() | {DESCRIPTION_FILE: description.encode()}).items():
            storage.write_atomically(path / name, content)

    @cached_property
    def _sentinel_names(self) -> dict[int, str]:
        return {i: f"<extra_id_{n}>" for n, i in enumerate(self._sentinel_ids)}

    @cached_property
    def _sentinel_pattern(self) -> re.Pattern[str]:
        return re.compile(f"<extra_id_({'|'.join(map(str, range(self.num_sentinels)))})>")

    def _files(self) -> dict[str, bytes]:
        return {}

    @abc.abstractmethod
    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        """Encodes plain texts, in which nothing is special."""

    @abc.abstractmethod
    def _decode(self, ids: list[int]) -> str:
        """Decodes ids among which there is no padding, EOS or sentinel."""

    @abc.abstractmethod
    def _join(self, parts: list[str]) -> str:
        """Joins decoded text and the names of sentinels."""
