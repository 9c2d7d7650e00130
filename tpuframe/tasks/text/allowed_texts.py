"""The texts of `generate --allowed`: their ids, and the way back from ids to the text as given."""

import logging
import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from tpuframe.data import DataConfig, Tokenizer
from tpuframe.data.records import read_records
from tpuframe.errors import UserError
from tpuframe.generation.allowed import AllowedOutputs

logger = logging.getLogger(__name__)


class AllowedTexts:
    """Decoding could change a text, as a tokenizer may lack a character, so ids are looked up."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        if not texts or not all(isinstance(text, str) for text in texts):
            raise UserError("allowed must be a list of one or more texts.")
        texts = list(dict.fromkeys(texts))
        encoded = tokenizer.encode_many(texts, sentinels=True)
        ids = encoded.wrap(tokenizer.target_start, [tokenizer.eos_id])
        self.outputs = AllowedOutputs(ids)
        self.checksum = zlib.crc32("\n".join(texts).encode())
        self._by_ids: dict[bytes, str] = {}
        alike = [
            (first, text)
            for text, own in zip(texts, ids, strict=True)
            if (first := self._by_ids.setdefault(own.tobytes(), text)) != text
        ]
        if alike:
            logger.warning(
                "%d allowed texts can never be written, as each has the same tokens as an earlier "
                "one. For example, %r stands for %r too",
                len(alike),
                *alike[0],
            )

    @classmethod
    def read(cls, file: str, tokenizer: Tokenizer) -> Self:
        """Each line that is not blank is one text, without the space at its ends."""
        lines = read_records(file, ["text"], DataConfig(format="text"))
        return cls([line["text"].strip() for line in lines], tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        return self._by_ids[np.array(ids, np.int32).tobytes()]
