"""The input side: files, tokenizers, objectives and batches.

Names load on first use, so that reading a config imports nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpuframe.data.config import DataConfig, SourceConfig
    from tpuframe.data.evaluation import EvalBatches, EvalExample
    from tpuframe.data.loader import TrainingBatches
    from tpuframe.data.records import Record, read_records
    from tpuframe.data.tokenizers import Tokenizer, load_tokenizer

__all__ = [
    "DataConfig",
    "EvalBatches",
    "EvalExample",
    "Record",
    "SourceConfig",
    "Tokenizer",
    "TrainingBatches",
    "load_tokenizer",
    "read_records",
]

_MODULES = {
    "config": ("DataConfig", "SourceConfig"),
    "evaluation": ("EvalBatches", "EvalExample"),
    "loader": ("TrainingBatches",),
    "records": ("Record", "read_records"),
    "tokenizers": ("Tokenizer", "load_tokenizer"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
