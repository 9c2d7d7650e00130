"""What sentence-transformers keeps beside a transformers model: its modules and its prompts."""

import dataclasses
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.data.tokenizers.published import CONFIG_FILE as TOKENIZER_FILE
from tpuframe.errors import ConfigError, UserError
from tpuframe.hub import ModelFiles
from tpuframe.layers.pooling import Activation, EmbedderConfig, PoolingMode
from tpuframe.pretrained.reader import Stored, read_weights
from tpuframe.pretrained.tensors import find_tensors

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"

# Older releases have a flag for each mode, and join the modes in this order.
_POOLING_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATION_CLASSES: dict[Activation, str] = {
    "identity": "linear.Identity",
    "tanh": "activation.Tanh",
    "relu": "activation.ReLU",
    "gelu": "activation.GELU",
    "silu": "activation.SiLU",
    "sigmoid": "activation.Sigmoid",
}
# Settings that would change the vectors and that we lack, each with the value that does nothing.
_IDLE_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "do_lower_case": False,
    "processing_kwargs": {},
    "query_length": None,
    "document_length": None,
    "query_expansion": None,
}
_IDLE_HEAD = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
# A tokenizer with no limit of its own states a huge one.
_NO_LIMIT = 1 << 30


@dataclasses.dataclass(frozen=True)
class Prompts:
    """How an embedder's texts are prepared: what is put before them, and where they are cut."""

    named: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default_name: str | None = None
    """The prompt of a text that is not said to be a query or a document."""
    max_length: int | None = None

    @property
    def query(self) -> str:
        return self.named.get("query", "")

    @property
    def document(self) -> str:
        return next(filter(None, map(self.named.get, _DOCUMENT_PROMPTS)), "")


class Modules(NamedTuple):
    """The modules that follow a folder's transformer."""

    config: EmbedderConfig
    read: Callable[[Targets], Arrays]
    """Reads the weights of the dense layers."""


class _Module(NamedTuple):
    #: A class's name, such as "Pooling". A class of another package keeps its whole path.
    kind: str
    path: str

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def read_modules(files: ModelFiles) -> Modules | None:
    """None for a model that sentence-transformers did not save."""
    if (listed := _listed_modules(files)) is None:
        return None
    transformer, pooling, *others = listed
    _refuse_settings(files, transformer.file(_TRANSFORMER_FILE), _IDLE_TRANSFORMER)
    layers, dense_modules, normalizes = [], [], False
    for module in others:
        _refuse_settings(files, module.file("config.json"), _IDLE_HEAD)
        if module.kind == "Dense":
            layers.append(_dense_layer(files, module) | {"normalize_input": normalizes})
            dense_modules.append(module)
        normalizes = module.kind == "Normalize"
    model = files.read_json(_MODEL_FILE) or {}
    values = _pooling(_module_config(files, pooling)) | {
        "dense": layers,
        "normalize": normalizes,
        "truncate_dim": model.get("truncate_dim"),
        "similarity": (model.get("similarity_fn_name") or "cosine").replace("dot_product", "dot"),
    }
    try:
        config = EmbedderConfig.from_mapping(values)
    except ConfigError as error:
        raise UserError(f"{files.name}: its sentence-transformers modules: {error}") from None

    def read(targets: Targets) -> Arrays:
        weights: Arrays = {}
        for index, module in enumerate(dense_modules):
            choices = [module.file(name) for name in ("model.safetensors", "pytorch_model.bin")]
            source, tensors = f"{files.name}/{module.path}", find_tensors(files, choices)
            weights |= read_weights(source, tensors, dense_names(index, targets), targets)
        return weights

    return Modules(config, read)


def read_prompts(files: ModelFiles) -> Prompts | None:
    """None for a model that sentence-transformers did not save."""
    if (listed := _listed_modules(files)) is None:
        return None
    model = files.read_json(_MODEL_FILE) or {}
    named, default = model.get("prompts") or {}, model.get("default_prompt_name")
    if not isinstance(named, dict) or not all(isinstance(x, str | None) for x in named.values()):
        raise UserError(f"{files.name}: {_MODEL_FILE}: prompts must give a text for each name.")
    named = {"query": "", "document": ""} | {name: text or "" for name, text in named.items()}
    if default is not None and default not in list(named):
        raise UserError(f"{files.name}: {_MODEL_FILE}: there is no prompt named {default!r}.")
    # Newer releases keep the limit only in the tokenizer's file.
    places = {_TRANSFORMER_FILE: "max_seq_length", TOKENIZER_FILE: "model_max_length"}
    limits = ((files.read_json(listed[0].file(x)) or {}).get(key) for x, key in places.items())
    limit = next((x for x in limits if isinstance(x, int) and x < _NO_LIMIT), None)
    return Prompts(named, default, limit)


def transformer_files(files: ModelFiles) -> ModelFiles:
    """Where the transformers model is. The first releases gave it a folder of its own."""
    is_nested = files.folder is not None and files.find("config.json") is None
    if is_nested and (listed := _listed_modules(files)) and listed[0].path:
        return ModelFiles(f"{files.name}/{listed[0].path}")
    return files


def dense_names(index: int, weights: Mapping[str, Any]) -> dict[str, Stored]:
    """What the file of one dense layer calls those of its weights that are among `weights`."""
    names = {
        f"projections.{index}.kernel": Stored("linear.weight", True),
        f"projections.{index}.bias": Stored("linear.bias"),
        f"projections.{index}.residual": Stored("residual.weight", True),
    }
    return {ours: theirs for ours, theirs in names.items() if ours in weights}


def module_files(config: EmbedderConfig, d_model: int, prompts: Prompts) -> dict[str, Any]:
    """The content of each JSON file, by its path. Old releases read these names too."""
    files: dict[str, Any] = {}
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, settings) in enumerate(_module_settings(config, d_model), start=1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        files[f"{number}_{kind}/config.json"] = settings
    files[_TRANSFORMER_FILE] = {"max_seq_length": prompts.max_length, "do_lower_case": False}
    files[_MODEL_FILE] = {
        "model_type": "SentenceTransformer",
        "prompts": dict(prompts.named),
        "default_prompt_name": prompts.default_name,
        "similarity_fn_name": config.similarity,
        **({"truncate_dim": config.truncate_dim} if config.truncate_dim else {}),
    }
    files[MODULES_FILE] = [{"idx": i, "name": str(i), **x} for i, x in enumerate(listed)]
    return files


def _module_settings(config: EmbedderConfig, d_model: int) -> Iterator[tuple[str, dict[str, Any]]]:
    pooling: dict[str, Any] = {flag: mode in config.modes for mode, flag in _POOLING_FLAGS.items()}
    if _pooling(pooling)["pooling"] != list(config.modes):  # The flags cannot state this order.
        pooling = {"pooling_mode": list(config.modes)}
    pooling |= {"word_embedding_dimension": d_model, "include_prompt": config.include_prompt}
    yield "Pooling", pooling
    for layer, size in zip(config.dense, config.input_sizes(d_model), strict=True):
        if layer.normalize_input:
            yield "Normalize", {}
        settings = {"in_features": size, "out_features": layer.size, "bias": layer.bias}
        activation = f"torch.nn.modules.{_ACTIVATION_CLASSES[layer.activation]}"
        residual = {"use_residual": True} if layer.residual else {}
        yield "Dense", {**settings, "activation_function": activation, **residual}
    if config.normalize:
        yield "Normalize", {}


def _listed_modules(files: ModelFiles) -> list[_Module] | None:
    """A Transformer, a Pooling, and then any Dense and Normalize modules."""
    if (content := files.read(MODULES_FILE)) is None:
        return None
    try:
        listed = [_Module(_kind(x["type"]), x["path"].strip("/")) for x in json.loads(content)]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        fault = f"does not list modules, each with a type and a path ({error!r})"
        raise UserError(f"{files.name}: {MODULES_FILE} {fault}; fetch it again.") from None
    kinds = [module.kind for module in listed]
    supported = "a Transformer, then a Pooling, then any Dense and Normalize modules"
    for kind in kinds:
        if kind not in ("Transformer", "Pooling", "Dense", "Normalize"):
            raise UserError(
                f"{files.name} has a {kind} module, without which its vectors would be wrong. "
                f"tpuframe reads {supported}; use sentence-transformers for this model."
            )
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
        found = ", ".join(kinds) or "nothing"
        raise UserError(f"{files.name}: {MODULES_FILE} lists {found}; tpuframe reads {supported}.")
    return listed


def _kind(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _module_config(files: ModelFiles, module: _Module) -> dict[str, Any]:
    file = module.file("config.json")
    if (values := files.read_json(file)) is None:
        raise UserError(f"{files.name} lacks {file}, of its {module.kind} module; fetch it again.")
    return values


def _pooling(values: Mapping[str, Any]) -> dict[str, Any]:
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if values.get(flag)]
    modes = values.get("pooling_mode") or flagged or "mean"
    return {
        "pooling": [modes] if isinstance(modes, str) else modes,
        "include_prompt": values.get("include_prompt", True),
    }


def _dense_layer(files: ModelFiles, module: _Module) -> dict[str, Any]:
    values = _module_config(files, module)
    path = str(values.get("activation_function", "torch.nn.Tanh"))
    activation = path.rpartition(".")[2].lower()
    if not path.startswith("torch.nn.") or activation not in typing.get_args(Activation):
        raise UserError(
            f"{files.name}: {module.path} has the activation {path}, which tpuframe lacks. It has "
            f"{', '.join(_ACTIVATION_CLASSES)}."
        )
    return {
        "size": values.get("out_features"),
        "bias": values.get("bias", True),
        "activation": activation,
        "residual": values.get("use_residual", False),
    }


def _refuse_settings(files: ModelFiles, file: str, idle: Mapping[str, Any]) -> None:
    for key, value in (files.read_json(file) or {}).items():
        if key in idle and value not in (None, idle[key]):
            raise UserError(
                f"{files.name}: {file} has {key}={value!r}, which tpuframe does not apply, so its "
                "vectors would be wrong. Use sentence-transformers for this model."
            )
