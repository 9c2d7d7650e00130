"""Trains a SentencePiece vocabulary with T5's control ids."""

import io
import logging
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence

import sentencepiece

from tpuframe.data.config import DataConfig
from tpuframe.data.records import BadRecords, read_records
from tpuframe.data.tokenizers.base import SENTINEL_PIECE
from tpuframe.data.tokenizers.subword import SentencePieceTokenizer
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

# SentencePiece passes over long lines, so a document is cut up, between words where it has any.
_SENTENCE = re.compile(r"\S.{0,510}(?=\s|$)|\S.{0,510}")


def read_texts(paths: Sequence[str], config: DataConfig) -> Iterator[str]:
    """The text of each path's records or, where they are pairs, their inputs and targets."""
    pair = (config.input_field, config.target_field)
    for path in paths:
        has_pairs = config.objective == "seq2seq" or _has_fields(path, pair, config)
        fields = pair if has_pairs else (config.text_field,)
        for record in read_records(path, fields, config, split="train"):
            yield from record.values()


def _has_fields(path: str, fields: Sequence[str], config: DataConfig) -> bool:
    try:
        return any(read_records(path, fields, config, bad=BadRecords(skip=False), split="train"))
    except DataError:
        return False


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, *, max_sentences: int, character_coverage: float
) -> SentencePieceTokenizer:
    """A unigram model of `vocab_size` pieces, from a seeded sample of the texts."""
    sentences = _sample_sentences(texts, max_sentences)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="unigram",
            vocab_size=vocab_size,
            character_coverage=character_coverage,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            num_threads=min(os.cpu_count() or 1, 64),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise DataError(_explain(str(error), vocab_size)) from error
    return SentencePieceTokenizer(model.getvalue())


def _sample_sentences(texts: Iterable[str], most: int) -> list[str]:
    """Reservoir sampling, so that memory does not grow with the corpus."""
    rng, sample, seen = random.Random(0), list[str](), 0
    for text in texts:
        for sentence in _SENTENCE.findall(SENTINEL_PIECE.sub(" ", text)):
            seen += 1
            if len(sample) < most:
                sample.append(sentence)
            elif (place := rng.randrange(seen)) < most:
                sample[place] = sentence
    if not sample:
        raise DataError("there is no text to learn a vocabulary from")
    logger.info("learning from %s of %s sentences", f"{len(sample):,}", f"{seen:,}")
    return sample


def _explain(message: str, vocab_size: int) -> str:
    if most := re.search(r"value <= (\d+)", message):
        return f"this text yields at most {most[1]} pieces. Lower --vocab-size, or give more text"
    if least := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return (
            f"the characters of this text alone need {least[1]} pieces. Raise --vocab-size, or "
            "lower --character-coverage"
        )
    return f"SentencePiece could not learn {vocab_size} pieces: {message}"
