"""Text to token ids and back, as a model's own tokenizer does it."""

from tpuframe.data.tokenizers.added import with_added_tokens
from tpuframe.data.tokenizers.base import Tokenizer
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.loading import load_tokenizer
from tpuframe.data.tokenizers.round_trip import lost_characters
from tpuframe.data.tokenizers.subword import SentencePieceTokenizer

__all__ = [
    "ByteTokenizer",
    "SentencePieceTokenizer",
    "Tokenizer",
    "load_tokenizer",
    "lost_characters",
    "with_added_tokens",
]
