"""An embedder's prefixes and length limit, between a config and a sentence-transformers folder."""

import dataclasses
from typing import Any

from tpuframe.data import DataConfig
from tpuframe.errors import UserError, suggestion
from tpuframe.pretrained.saved_run import SavedRun, find_run
from tpuframe.pretrained.sentence_transformers import Prompts, read_prompts
from tpuframe.pretrained.sources import own_files
from tpuframe.tasks.text.embedder import text_limit


def folder_prompts(name: str | None) -> Prompts | None:
    """None for a run, and for a model that sentence-transformers did not save."""
    files = None if name is None or find_run(name) else own_files(name)
    return read_prompts(files) if files else None


def data_of_folder(name: str) -> dict[str, Any]:
    """The keys of `data` that a sentence-transformers folder sets for a command."""
    if (prompts := folder_prompts(name)) is None:
        return {}
    limit = {"input_length": prompts.max_length} if prompts.max_length else {}
    return {"prefix": prompts.query, "document_prefix": prompts.document, **limit}


def with_prefixes(data: DataConfig, pretrained: str | None, run: SavedRun | None) -> DataConfig:
    """A config that sets neither prefix takes both from the embedder that it starts from."""
    theirs: dict[str, Any] = {}
    if not data.prefix and data.document_prefix is None and pretrained:
        is_embedder = run and run.values.get("model", {}).get("embedder")
        theirs = run.values.get("data", {}) if run and is_embedder else data_of_folder(pretrained)
    return dataclasses.replace(
        data,
        prefix=theirs.get("prefix", data.prefix),
        document_prefix=theirs.get("document_prefix", data.document_prefix) or "",
    )


def prompts_of(data: DataConfig, name: str | None, *, sets_prefix: bool = False) -> Prompts:
    """The prompts of a command's model. `sets_prefix` says that the command gave `data.prefix`.

    A folder keeps its further prompts and its default. Otherwise the default is the query's.
    """
    folder = folder_prompts(name)
    named = {"query": data.prefix, "document": data.document_prefix or ""}
    if folder and not sets_prefix:
        return Prompts({**folder.named, **named}, folder.default_name, text_limit(data))
    others = folder.named if folder else {}
    return Prompts({**others, **named}, "query" if data.prefix else None, text_limit(data))


def prompt_text(prompts: Prompts, name: str | None) -> str:
    """The prefix that `--prompt` names, or the default one."""
    name = name or prompts.default_name
    if name is not None and name not in prompts.named:
        known = f"the model has {', '.join(prompts.named)}.{suggestion(name, prompts.named)}"
        raise UserError(f"--prompt: there is no prompt named {name!r}; {known}")
    return prompts.named[name] if name else ""
