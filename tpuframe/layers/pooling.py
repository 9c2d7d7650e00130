"""One vector for each text: pooling over its tokens, then any dense layers and normalisation.

These are sentence-transformers' Pooling, Dense and Normalize modules, for packed rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.layers.positions import segment_positions

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]

_ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "identity": lambda x: x,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
}


@dataclasses.dataclass(frozen=True)
class ProjectionConfig(Section):
    """A dense layer after the pooling."""

    size: PositiveInt
    bias: bool = False
    activation: Activation = "identity"
    residual: bool = False
    """Adds the layer's input to its output, through a matrix of its own if their sizes differ."""
    normalize_input: bool = False


@dataclasses.dataclass(frozen=True)
class EmbedderConfig(Section):
    """How the encoder's outputs become a text's vector. By default it is their mean."""

    pooling: PoolingMode | tuple[PoolingMode, ...] = "mean"
    """The vectors of several modes are joined end to end."""
    include_prompt: bool = True
    """Whether the prefix's tokens are pooled too. The encoder reads them either way."""
    dense: tuple[ProjectionConfig, ...] = ()
    normalize: bool = False
    truncate_dim: PositiveInt | None = None
    """Keeps only this many of a vector's first values."""
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine"
    """How a search compares two vectors."""

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        return (self.pooling,) if isinstance(self.pooling, str) else self.pooling

    def input_sizes(self, d_model: int) -> list[int]:
        """The size of the vectors that each dense layer reads."""
        return [len(self.modes) * d_model, *(layer.size for layer in self.dense)][:-1]

    def problems(self) -> Iterator[Problem]:
        if not self.modes:
            yield "pooling", "is empty; give a mode such as mean."


class Projection(nnx.Module):
    """It sees one vector for each text, so it can afford float32 and whole weights."""

    def __init__(self, config: ProjectionConfig, in_features: int, rngs: nnx.Rngs) -> None:
        def matrix() -> nnx.Param[jax.Array]:
            values = nnx.initializers.lecun_normal()(rngs.params(), (in_features, config.size))
            return nnx.Param(values, logical_axes=(None, None))

        self.config = config
        self.kernel = matrix()
        if config.bias:
            self.bias = nnx.Param(jnp.zeros(config.size), logical_axes=(None,))
        if config.residual and in_features != config.size:
            self.residual = matrix()

    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        x = unit_length(x) if config.normalize_input else x
        y = jnp.matmul(x, self.kernel[...], precision="highest")
        y = _ACTIVATIONS[config.activation](y + self.bias[...] if config.bias else y)
        if hasattr(self, "residual"):
            return y + jnp.matmul(x, self.residual[...], precision="highest")
        return y + x if config.residual else y


def projections(config: EmbedderConfig, d_model: int, rngs: nnx.Rngs) -> nnx.List[Projection]:
    """The dense layers, which a model keeps as its `projections`."""
    layers = zip(config.dense, config.input_sizes(d_model), strict=True)
    return nnx.List([Projection(layer, size, rngs) for layer, size in layers])


def text_vectors(
    model: Any, states: jax.Array, segment_ids: jax.Array, is_prompt: jax.Array, texts: int = 1
) -> jax.Array:
    """float32 [rows, texts, width], from the encoder's [rows, length, d_model] `states`.

    A row holds up to `texts` texts, numbered from 1 by `segment_ids`. `is_prompt`, [rows, length],
    marks the tokens of their prefixes. The vector of an absent text is finite and means nothing.
    """
    config = getattr(model.config, "embedder", None) or EmbedderConfig()
    positions = segment_positions(segment_ids, segment_ids.shape[1])
    pooled_ids = segment_ids if config.include_prompt else jnp.where(is_prompt, 0, segment_ids)
    states = jnp.where(pooled_ids[..., None] != 0, states.astype(jnp.float32), 0)
    parts = [_pool(mode, states, pooled_ids, positions, texts) for mode in config.modes]
    vectors = jnp.concatenate(parts, axis=-1)
    for layer in model.projections if config.dense else ():
        vectors = layer(vectors)
    vectors = unit_length(vectors) if config.normalize else vectors
    return vectors[..., : config.truncate_dim]


def unit_length(x: jax.Array) -> jax.Array:
    """Each vector over its norm. A vector of zeros stays so, and has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))


def _pool(
    mode: PoolingMode, states: jax.Array, segment_ids: jax.Array, positions: jax.Array, texts: int
) -> jax.Array:
    belongs = segment_ids[:, None, :] == jnp.arange(1, texts + 1)[:, None]  # [rows, texts, length]
    if mode == "max":
        of_row = functools.partial(jax.ops.segment_max, num_segments=texts)
        largest = jax.vmap(of_row)(states, segment_ids - 1)
        return jnp.where(belongs.any(axis=2, keepdims=True), largest, 0)
    # Every other mode is a weighted sum, which is one matrix product and needs no gather.
    weights = belongs.astype(jnp.float32)
    ranks = weights * (positions[:, None, :] + 1)
    if mode == "weightedmean":
        weights = ranks
    elif mode == "lasttoken":
        weights *= ranks == ranks.max(axis=2, keepdims=True)
    elif mode == "cls":
        weights *= ranks == ranks.min(axis=2, keepdims=True, where=belongs, initial=jnp.inf)
    total = jnp.maximum(weights.sum(axis=2, keepdims=True), 1)
    sums = jnp.einsum("rtl,rld->rtd", weights, states, precision="highest")
    return sums / (jnp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
