"""What a click model keeps from the run that it starts from, and what in it may grow."""

from typing import Any

import jax.numpy as jnp

from tpuframe.checkpoint.reader import Arrays
from tpuframe.errors import ConfigError, DataError
from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.tasks.recommender.sections import RecommenderDataConfig
from tpuframe.tasks.recommender.table_sizes import Sizes, StoredTable, stored_sizes
from tpuframe.tasks.recsys.files import as_tuple
from tpuframe.tasks.recsys.warm_start import Origin

# The keys that give the weights their shapes or their meaning.
_MODEL_KEYS = (
    *("head", "embedding_dim", "bottom_mlp", "top_mlp", "embedding_optimizer"),
    *("interaction", "cross_layers", "cross_rank"),
)


def earlier_sizes(origin: Origin, config: Any) -> Sizes:
    """The sizes of the checkpoint's model. It raises if `config` describes another kind."""
    model = RecommenderConfig.from_mapping(origin.run.values["model"])
    data = RecommenderDataConfig.from_mapping(origin.run.values["data"])
    origin.refuse_differences(_meaning(model, data), _meaning(config.model, config.data))
    rows = {}
    for table in config.data.tables:
        stored = StoredTable.from_identity(origin.identity, table.table_name)
        if stored is None:
            raise origin.run.misfit(f"table {table.table_name!r}")
        _refuse_fewer("data.sparse_fields", table.vocabulary_size, stored.rows, origin)
        rows[table.table_name] = stored.rows
    sizes = stored_sizes(origin.manifest, rows)
    _refuse_fewer("model.num_items", config.model.num_items, sizes.num_outputs, origin)
    return sizes


def at_least(sizes: Sizes, earlier: Sizes) -> Sizes:
    """A day's data may lack the largest ids, whose rows must stay."""
    if sizes.dense_width != earlier.dense_width:
        raise DataError(
            f"the records have {sizes.dense_width} dense values, but those of model.pretrained "
            f"had {earlier.dense_width}"
        )
    rows = {name: max(count, earlier.table_rows[name]) for name, count in sizes.table_rows.items()}
    return Sizes(rows, sizes.dense_width, max(sizes.num_outputs, earlier.num_outputs))


def with_more_outputs(weights: Arrays, last_layer: int, num_outputs: int) -> Arrays:
    """The `next_item` head gives each new item a logit of zero."""
    padded = {}
    for name in (f"top.layers.{last_layer}.kernel", f"top.layers.{last_layer}.bias"):
        *others, count = weights[name].shape
        padded[name] = jnp.pad(weights[name], [(0, 0)] * len(others) + [(0, num_outputs - count)])
    return weights | padded


def _meaning(model: RecommenderConfig, data: RecommenderDataConfig) -> dict[str, Any]:
    # A hashed id's row depends on the table's size, so such a table cannot grow.
    tables = sorted(
        f"{'+'.join(as_tuple(table.fields))} ({table.combiner}"
        + (f", hashed to {table.vocabulary_size:,} rows)" if table.hashed else ")")
        for table in data.tables
    )
    values = model.to_mapping()
    return {f"model.{key}": values[key] for key in _MODEL_KEYS} | {
        "data.sparse_fields": ", ".join(tables),
        "data.dense_fields": list(data.dense_fields),
        "data.dense_transform": data.dense_transform,
    }


def _refuse_fewer(key: str, given: int | None, stored: int, origin: Origin) -> None:
    if given is not None and given < stored:
        message = f"allows {given:,} ids, but {origin.run.name} has {stored:,}; it can only grow."
        raise ConfigError([(key, message)])
