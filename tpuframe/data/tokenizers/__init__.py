"""Text to token ids and back, with T5's conventions."""

from tpuframe.data.tokenizers.base import Tokenizer
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.loading import load_tokenizer
from tpuframe.data.tokenizers.losses import lost_characters
from tpuframe.data.tokenizers.subword import SentencePieceTokenizer

__all__ = [
    "ByteTokenizer",
    "SentencePieceTokenizer",
    "Tokenizer",
    "load_tokenizer",
    "lost_characters",
]
