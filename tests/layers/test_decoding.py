"""Decoding gives the forward pass's logits, whatever the parts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.layers.support import jit, seeded
from tpuframe import generate
from tpuframe.layers import (
    MLP,
    Attention,
    AttentionCore,
    AuxiliaryLoss,
    LayerConfig,
    RoPE,
    TransformerBlockSubmodules,
    layer_spec,
)
from tpuframe.layers.kv_cache import as_cursor
from tpuframe.models.decoder_only import DecoderOnly
from tpuframe.models.t5 import T5, GenerationConfig, T5Config

VOCAB, STEPS = 24, 7
INPUTS, TARGETS = np.random.default_rng(0).integers(2, VOCAB, (2, 3, STEPS))
LENGTHS = np.array([STEPS, 3, 1])
SEGMENTS = (np.arange(STEPS) < LENGTHS[:, None]).astype(np.int32)
slow = pytest.mark.slow


class RotaryCore(AttentionCore):
    def __call__(self, q, k, v, **options):
        q, k = (RoPE(10)(x, jnp.arange(x.shape[1])) for x in (q, k))
        return super().__call__(q, k, v, **options)


class SharpCore(AttentionCore):
    def __call__(self, q, k, v, **options):
        return super().__call__(2 * q, k, v, **options)

    def decode(self, q, k, v, bias, visible):
        return super().decode(2 * q, k, v, bias, visible)


class Halved(Attention):
    def __call__(self, *arguments):
        return super().__call__(*arguments) / 2

    def decode(self, x, context, cache, position):
        assert position.shape == ()
        y, cache = super().decode(x, context, cache, position)
        return y / 2, cache


class RunningSum(MLP):
    decode = None

    def __call__(self, x, key):
        return super().__call__(x.cumsum(1), key)


class Noisy(MLP):
    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.drop, self.size = nnx.Dropout(0.5, rngs=rngs), AuxiliaryLoss(jnp.zeros(()))

    def __call__(self, x, key):
        self.size[...] = x.mean()
        return self.drop(super().__call__(x, key))


def t5_with(*replacements):
    layer = layer_spec("local", cross_attention=True, causal=True)
    for path, part in replacements:
        if path == "self_attention":
            part = dataclasses.replace(layer.submodules.self_attention, module=part)
        layer = layer.with_submodule(path, part)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": VOCAB}
    config = T5Config(**sizes, num_encoder_layers=1, num_decoder_layers=1)
    return seeded(lambda rngs: T5(config, None, layer, rngs=rngs))


def language_model(core=AttentionCore):
    config = LayerConfig(d_model=8, d_ff=8, d_kv=4, num_heads=4, num_kv_heads=2)
    options = {"rope": RoPE(10), "window": (3, 0), "soft_cap": 2.0, "scale": 0.7}
    layers = [layer_spec("local", causal=True, **x) for x in (options, {"own_bias": True})]
    stack = TransformerBlockSubmodules(layers).with_submodule("self_attention.core_attention", core)
    return seeded(lambda rngs: DecoderOnly(config, stack, vocab_size=VOCAB, rngs=rngs))


@jit
def decoded(model):
    memory, cache = model.prefill(model.encode(INPUTS, SEGMENTS), SEGMENTS, 1, STEPS)

    def step(cache, position):
        ids, cursor = jnp.asarray(TARGETS)[:, position, None], as_cursor(position, 3)
        logits, cache = model.decode_next(ids, memory, cache, cursor)
        return cache, logits[:, 0]

    return jax.lax.scan(step, cache, jnp.arange(STEPS))[1].swapaxes(0, 1)


@jit
def forward(model, *arrays):
    model = nnx.clone(model)
    model.eval()
    return model(*arrays)


CORES = [(f"{name}_attention.core_attention", RotaryCore) for name in ("self", "cross")]


@pytest.mark.parametrize(
    ("replacements", "has_cache"),
    [
        (CORES, False),
        pytest.param([("mlp", RunningSum)], False, marks=slow),
        ([("self_attention", Halved), (CORES[1][0], SharpCore), ("mlp", Noisy)], True),
    ],
)
def test_an_encoder_decoder(replacements, has_cache, caplog):
    model = t5_with(*replacements)
    np.testing.assert_allclose(decoded(model), forward(model, INPUTS, TARGETS, SEGMENTS), atol=1e-5)
    assert ("without a KV cache" not in caplog.text) == has_cache


def test_a_cache_is_refused_for_a_core_that_it_would_skip():
    def step(model):
        cache = model.decoder.start_cache(model.encode(INPUTS), 1, STEPS)
        return model.decode_step(TARGETS[:, :1], SEGMENTS, cache, 0)

    with pytest.raises(TypeError, match="RotaryCore has no `decode`"):
        jax.eval_shape(step, t5_with(CORES[0]))


@pytest.mark.parametrize("core", [AttentionCore, pytest.param(RotaryCore, marks=slow)])
def test_a_decoder_alone_continues_prompts_of_any_length(core):
    model, whole = language_model(core), np.zeros((3, 2 * STEPS), int)
    for row, length in enumerate(LENGTHS):
        whole[row, : length + STEPS - 1] = [*INPUTS[row, :length], *TARGETS[row, 1:]]
    logits = np.asarray(forward(model, whole))
    expected = [x[length - 1 :][:STEPS] for x, length in zip(logits, LENGTHS, strict=True)]
    np.testing.assert_allclose(decoded(model), expected, atol=1e-5)


@slow
def test_beams_agree_with_and_without_a_cache_and_from_vectors():
    class Plain(AttentionCore):
        def __call__(self, q, k, v, **options):
            return super().__call__(q, k, v, **options)

    def outputs(model, prompts):
        config = GenerationConfig(beams=3, max_new_tokens=6)
        options = {"xla_backend_optimization_level": 0}
        return generate(model, prompts, config, batch_size=2, compiler_options=options)

    model, prompts = language_model(), [x[:n] for x, n in zip(INPUTS, LENGTHS, strict=True)]
    vectors = [np.asarray(model.embedding.table[...])[ids] for ids in prompts]
    assert outputs(model, prompts) == outputs(language_model(Plain), vectors)


def test_vectors_stand_for_ids_and_hidden_states_come_out():
    @jit
    def both(model):
        vectors = model.embed(INPUTS), model.embed_targets(TARGETS)
        found = model(*vectors, SEGMENTS, return_hidden_states=True)
        encoder = model.without_decoder()
        dropped = encoder.encode(INPUTS, SEGMENTS, jax.random.key(0))
        return (
            model(INPUTS, TARGETS, SEGMENTS),
            vectors,
            encoder.encode(INPUTS, SEGMENTS),
            dropped,
            found,
        )

    expected, vectors, encoded, dropped, (logits, encoder, decoder) = both(t5_with())
    np.testing.assert_allclose(logits, expected, atol=1e-6)
    np.testing.assert_allclose([*encoder, decoder[0]], [vectors[0], encoded, vectors[1]], atol=1e-6)
    assert not np.allclose(dropped, encoded)


def test_a_decoder_that_sees_the_future_is_refused():
    stack = TransformerBlockSubmodules([layer_spec("local")])
    with pytest.raises(ValueError, match="causal=True"):
        seeded(lambda rngs: DecoderOnly(LayerConfig(4, 4, 2, 2), stack, vocab_size=4, rngs=rngs))
