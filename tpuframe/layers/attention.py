"""Multi-head attention. The defaults are T5's: no biases, and no scaling of the scores."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.kernels.attention import TokenOrigins, drop_values
from tpuframe.layers import kv_cache, residual
from tpuframe.layers.config import AttentionContext, LayerConfig
from tpuframe.layers.cores import AttentionCore
from tpuframe.layers.dense import Dense
from tpuframe.layers.dropout import split_layer_key, with_origins
from tpuframe.layers.kv_cache import Cursor, KeyValues
from tpuframe.layers.positions import RoPE, segment_positions
from tpuframe.layers.spec import Buildable, build_module
from tpuframe.parallel.sharding import constrain


@dataclasses.dataclass(frozen=True)
class AttentionSubmodules:
    linear_q: Buildable = Dense
    linear_k: Buildable = Dense
    linear_v: Buildable = Dense
    core_attention: Buildable = AttentionCore
    linear_proj: Buildable = Dense
    q_layernorm: Buildable | None = None
    """Normalises each head, before RoPE. It is built with `d_kv` as its `d_model`."""
    k_layernorm: Buildable | None = None


def bias_table(config: LayerConfig, rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
    init = nnx.initializers.variance_scaling(1.0, "fan_avg", "uniform")
    table = init(rngs.params(), (config.relative_buckets, config.num_heads), jnp.float32)
    return nnx.Param(table, logical_axes=(None, None))


def decodes_as_it_trains(part: object) -> bool:
    """False if a class has no `decode`, or replaces `__call__` and inherits an older `decode`."""
    nearest = next(c for c in type(part).__mro__ if vars(c).keys() & {"__call__", "decode"})
    return callable(vars(nearest).get("decode"))


class Attention(nnx.Module):
    """Self attention; with `cross`, attention to the context's memory; with `merged`, to both.

    `rope`, `window` and the bias apply to self attention's keys only. `window` is how far a query
    sees to its left and right. `own_bias` replaces the stack's table with one of this layer's.
    """

    def __init__(
        self,
        config: LayerConfig,
        *,
        submodules: AttentionSubmodules | None = None,
        causal: bool = False,
        cross: bool = False,
        merged: bool = False,
        rope: RoPE | None = None,
        window: tuple[int, int] | None = None,
        scale: float = 1.0,
        soft_cap: float | None = None,
        own_bias: bool = False,
        dropout_rate: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if cross and (merged or rope or window or own_bias):
            raise ValueError("merged, rope, window and own_bias are for self attention only.")
        parts = submodules or AttentionSubmodules()
        self.config, self.causal, self.cross, self.merged = config, causal, cross, merged
        self.rope, self.window, self.scale, self.soft_cap = rope, window, scale, soft_cap
        self.dropout_rate = config.dropout_rate if dropout_rate is None else dropout_rate
        width, kv_width = config.num_heads * config.d_kv, self._kv_heads * config.d_kv
        source = (config.d_memory if cross else None) or config.d_model

        def linear(spec: Buildable, *sizes: int, variance: float = 1, inward: bool = True) -> Dense:
            axes = ("embed", "heads") if inward else ("heads", "embed")
            init = nnx.initializers.variance_scaling(variance, "fan_in", "normal")
            return build_module(
                spec, config, *sizes, logical_axes=axes, kernel_init=init, rngs=rngs
            )

        def head_norm(spec: Buildable | None) -> Any:
            narrow = dataclasses.replace(config, d_model=config.d_kv)
            return None if spec is None else build_module(spec, narrow, rngs=rngs)

        # What `scale` leaves of the usual 1 / sqrt(d_kv) goes into the queries' initial weights.
        variance = 1 / (config.d_kv * scale**2)
        self.linear_q = linear(parts.linear_q, config.d_model, width, variance=variance)
        self.linear_k = linear(parts.linear_k, source, kv_width)
        self.linear_v = linear(parts.linear_v, source, kv_width)
        self.core_attention = build_module(parts.core_attention, config, rngs=rngs)
        self.linear_proj = linear(parts.linear_proj, width, config.d_model, inward=False)
        self.q_layernorm = head_norm(parts.q_layernorm)
        self.k_layernorm = head_norm(parts.k_layernorm)
        self.relative_bias = bias_table(config, rngs) if own_bias else None

    def __call__(
        self,
        x: jax.Array,
        context: AttentionContext | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        context = with_origins(context or AttentionContext())
        positions = context.positions
        if positions is None and self.rope:
            positions = segment_positions(context.segment_ids, x.shape[1])
        x = residual.gathered(x)
        q, ids = self._queries(x, positions), context.segment_ids

        def to_self(key: jax.Array | None, **options: Any) -> Any:
            options |= {"window": self.window} if self.window else {}
            k, v = self._key_values(x, positions)
            v, key = self._drop_by_example(v, context.origins, key)
            return self._core(q, k, v, ids, ids, key, self._table(context), self.causal, **options)

        def to_memory(key: jax.Array | None, **options: Any) -> Any:
            k, v = self._key_values(self._memory(context))
            memory_ids, causal = context.memory_segment_ids, self.causal and self.cross
            v, key = self._drop_by_example(v, context.memory_origins, key)
            return self._core(q, k, v, ids, memory_ids, key, None, causal, **options)

        if not self.merged:
            return self._merge_heads((to_memory if self.cross else to_self)(dropout_key))
        keys = split_layer_key(dropout_key, 2)
        own, other = (
            to_self(keys[0], return_logsumexp=True),
            to_memory(keys[1], return_logsumexp=True),
        )
        return self._merge_heads(_one_softmax(*own, *other))

    def cached(self, x: jax.Array, positions: jax.Array | None = None) -> KeyValues:
        """The keys and values of a prompt at its positions, or of a memory."""
        keys, values = self._key_values(x, positions)
        return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def start_cache(self, context: AttentionContext, rows: int, length: int) -> KeyValues:
        """The memory's keys and values, or for self attention room for `length` of them."""
        if self.cross:
            return self.cached(self._memory(context))
        dtype = self.config.execution.dtype
        return kv_cache.empty(rows, self._kv_heads, length, self.config.d_kv, dtype)

    def decode(
        self,
        x: jax.Array,
        context: AttentionContext,
        cache: KeyValues,
        position: jax.Array | Cursor,
        earlier: KeyValues | None = None,
    ) -> tuple[jax.Array, KeyValues]:
        """Attends from one position of each hypothesis; x is [batch, hypotheses, d_model].

        Self attention also sees `earlier`: the cached memory if it is merged, or else a prompt.
        """
        core, ids = self.core_attention, context.memory_segment_ids
        if not decodes_as_it_trains(core):
            raise TypeError(
                f"{type(core).__name__} has no `decode` to match its `__call__`, so a KV cache "
                "would give other results than the forward pass. Give it one."
            )
        attend = functools.partial(kv_cache.attend, memory_segment_ids=ids)
        capped: dict[str, Any] = {} if self.soft_cap is None else {"soft_cap": self.soft_cap}
        if type(core).decode is AttentionCore.decode:
            attend = functools.partial(attend, **capped)
        else:
            attend = functools.partial(attend, core=functools.partial(core.decode, **capped))
        if self.cross:
            return self._merge_heads(attend(self._queries(x, None), memory=cache)), cache

        cursor = kv_cache.as_cursor(position, len(x))
        positions, has_prompt = cursor.position[:, None], earlier is not None and not self.merged
        if has_prompt:
            positions += jnp.count_nonzero(ids, axis=1, keepdims=True)  # type: ignore[arg-type]
        cache = kv_cache.write(cache, *self._key_values(x, positions), cursor)
        output = attend(
            self._queries(x, positions),
            cache,
            cursor,
            memory=earlier,
            memory_is_prompt=has_prompt,
            relative_bias=self._table(context),
            max_distance=self.config.relative_max_distance,
            window=self.window[0] if self.window else None,
        )
        return self._merge_heads(output), cache

    @jax.named_scope("attention_core")
    def _core(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        q_ids: jax.Array | None,
        kv_ids: jax.Array | None,
        dropout_key: jax.Array | None,
        table: jax.Array | None,
        causal: bool,
        **options: Any,
    ) -> Any:
        """Options that T5 lacks are passed only when set, so a core need not know them."""
        if (q_ids is None) != (kv_ids is None):
            q_ids = jnp.ones(q.shape[:2], jnp.int32) if q_ids is None else q_ids
            kv_ids = jnp.ones(k.shape[:2], jnp.int32) if kv_ids is None else kv_ids
        if self.soft_cap is not None:
            options["soft_cap"] = self.soft_cap
        return self.core_attention(
            q,
            k,
            v,
            relative_bias=table,
            causal=causal,
            max_distance=self.config.relative_max_distance,
            dropout_rate=0.0 if dropout_key is None else self.dropout_rate,
            dropout_key=dropout_key,
            q_segment_ids=q_ids,
            kv_segment_ids=kv_ids,
            **options,
        )

    def _drop_by_example(
        self, v: jax.Array, origins: TokenOrigins | None, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The values and the core's key. A core draws by row, which numbered examples must not."""
        if key is None or origins is None or not self.dropout_rate:
            return v, key
        return drop_values(v, self.dropout_rate, key, origins), None

    def _queries(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        q = self._heads(self.linear_q, x, self.q_layernorm, positions)
        return q if self.scale == 1 else (q.astype(jnp.float32) * self.scale).astype(q.dtype)

    def _key_values(
        self, x: jax.Array, positions: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        keys = self._heads(self.linear_k, x, self.k_layernorm, positions)
        return keys, self._heads(self.linear_v, x)

    @jax.named_scope("attention_projection")
    def _heads(
        self, linear: Dense, x: jax.Array, norm: Any = None, positions: jax.Array | None = None
    ) -> jax.Array:
        projected = constrain(linear(residual.for_projection(x)), "batch", "length", "heads")
        heads = projected.reshape(*x.shape[:2], -1, self.config.d_kv)
        heads = heads if norm is None else norm(heads).astype(heads.dtype)
        return heads if self.rope is None or positions is None else self.rope(heads, positions)

    @jax.named_scope("attention_projection")
    def _merge_heads(self, output: jax.Array) -> jax.Array:
        return self.linear_proj(output.reshape(*output.shape[:2], -1))

    def _table(self, context: AttentionContext) -> jax.Array | None:
        return context.relative_bias if self.relative_bias is None else self.relative_bias[...]

    @property
    def _kv_heads(self) -> int:
        return self.config.num_kv_heads or self.config.num_heads

    @staticmethod
    def _memory(context: AttentionContext) -> jax.Array:
        if context.memory is None:
            raise ValueError(
                "cross attention needs the encoder's output: pass AttentionContext(memory=...)."
            )
        return context.memory


def _one_softmax(a: jax.Array, a_lse: jax.Array, b: jax.Array, b_lse: jax.Array) -> jax.Array:
    """Attention over two sets of keys, from the output and the log-sum-exp of each."""
    # Padding sees no key of either set, and inf - inf is NaN.
    share = jax.nn.sigmoid(jnp.maximum(a_lse, -1e30) - jnp.maximum(b_lse, -1e30))[..., None]
    return (share * a + (1 - share) * b).astype(a.dtype)
