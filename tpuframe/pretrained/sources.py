"""What a model's name stands for, when it is not a run."""

from tpuframe.hub import ModelFiles
from tpuframe.pretrained.adapters import base_of, open_adapter
from tpuframe.pretrained.saved_run import find_run
from tpuframe.pretrained.sentence_transformers import transformer_files
from tpuframe.pretrained.t5x import find_t5x, open_t5x
from tpuframe.storage import to_path


def open_files(name: str) -> ModelFiles:
    """A Hugging Face model as it is, or a T5X checkpoint or a PEFT adapter in that form."""
    if checkpoint := find_t5x(to_path(name)):
        return open_t5x(name, checkpoint)
    files = transformer_files(ModelFiles(name))
    base = base_of(files)
    return files if base is None else open_adapter(files, base)


def own_files(name: str) -> ModelFiles | None:
    """The folder or the hub model itself, even if it only adapts another. None for T5X's."""
    return None if find_t5x(to_path(name)) else ModelFiles(name)


def places_of(name: str) -> list[ModelFiles]:
    """Where its tokenizer and its settings may be, nearest first: an adapter has its base's."""
    if find_run(name) or to_path(name).is_file():
        return []
    files = transformer_files(ModelFiles(name))
    base = base_of(files)
    return [files] if base is None else [files, ModelFiles(base)]
