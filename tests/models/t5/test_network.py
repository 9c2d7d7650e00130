import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from tests.models.t5 import definition
from tpuframe.layers import (
    AttentionContext,
    AttentionCore,
    Execution,
    FlashCore,
    FusedSoftmaxCore,
    ModuleSpec,
    TransformerBlockSubmodules,
    build_module,
)
from tpuframe.models.t5 import T5, T5Config, specs
from tpuframe.training.weights import named_leaves

# Heads x d_kv is not d_model, as in several published sizes.
SIZES = {"vocab_size": 50, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 3}
DEPTHS = {"num_encoder_layers": 2, "num_decoder_layers": 1, "relative_max_distance": 20}
T5_1_1 = T5Config.preset("t5-1.1-small", **SIZES, **DEPTHS)
T5_1_0 = T5Config.preset("t5-small", **SIZES, **DEPTHS)
RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = RANDOM.integers(1, 50, (2, 30)), RANDOM.integers(0, 50, (2, 9))

jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
forward = jit(lambda model, *arrays, **options: model(*arrays, **options))


def build(config=T5_1_1, stacks=(None, None), **execution):
    """A model whose weights depend only on their names, and are nowhere trivially 0 or 1."""
    create = functools.partial(T5, config, *stacks, execution=Execution(**execution))
    graph, state = nnx.split(nnx.eval_shape(lambda: create(rngs=nnx.Rngs(0))))
    values = [
        jnp.asarray(
            np.random.default_rng(list(name.encode())).normal(0, 0.35, x.shape), jnp.float32
        )
        for name, x in named_leaves(state).items()
    ]
    return nnx.merge(graph, jax.tree.structure(state).unflatten(values))


@pytest.mark.parametrize(
    ("config", "spec"),
    [(T5_1_0, "local"), (T5_1_1, "local"), (T5_1_1, "flash"), (T5_1_1, "fused_softmax")],
)
def test_packed_and_padded_rows_match_the_definition_of_each_example(config, spec):
    model = build(config, specs.block_specs(spec, 2, 1))
    input_segments = np.array([[1] * 25 + [2] * 3 + [0] * 2, [1] * 30])
    target_segments = np.array([[1] * 4 + [2] * 4 + [0], [1] * 9])
    logits = forward(model, INPUTS, TARGETS, input_segments, target_segments)
    assert np.isfinite(logits).all()
    weights = named_leaves(nnx.state(model))
    for row, segment in [(0, 1), (0, 2), (1, 1)]:
        inputs, targets = input_segments[row] == segment, target_segments[row] == segment
        expected = definition.logits(config, weights, INPUTS[row, inputs], TARGETS[row, targets])
        np.testing.assert_allclose(logits[row, targets], expected, atol=2e-5)


def test_without_segments_id_0_pads_only_the_encoder():
    model, inputs, targets = build(), INPUTS.copy(), TARGETS.copy()
    inputs[0, 11:], targets[0, [0, 4]] = 0, 0
    expected = definition.logits(T5_1_1, named_leaves(nnx.state(model)), inputs[0, :11], targets[0])
    np.testing.assert_allclose(forward(model, inputs, targets)[0], expected, atol=2e-5)


def test_an_id_outside_the_vocabulary_is_never_read_as_another():
    inputs = INPUTS.copy()
    inputs[0, 3], inputs[1, 3] = 50, -1
    assert np.isnan(forward(build(), inputs, TARGETS)).all()


@jit
def gradients(model):
    direction = np.random.default_rng(1).normal(size=(2, 9, 50))
    key = jax.random.key(3)
    found = nnx.grad(lambda m: (m(INPUTS, TARGETS, dropout_key=key) * direction).sum())(model)
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(found)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("execution", "tolerance"),
    [
        ({"remat": "minimal"}, 1e-5),
        ({"remat": "attention", "scan_layers": True}, 1e-5),
        ({"gradient_dtype": jnp.bfloat16}, 5e-3),
        ({"dtype": jnp.bfloat16}, 5e-2),
    ],
)
def test_execution_settings_keep_the_gradients_with_dropout_on(execution, tolerance):
    plain, other = gradients(build()), gradients(build(**execution))
    assert np.linalg.norm(other - plain) < tolerance * np.linalg.norm(plain)


def test_dropout_needs_a_key_and_follows_it():
    model = build()
    a, again, b = (
        forward(model, INPUTS, TARGETS, dropout_key=jax.random.key(n)) for n in (1, 1, 2)
    )
    assert (a == again).all()
    assert not np.allclose(a, b) and not np.allclose(a, forward(model, INPUTS, TARGETS))


def test_an_explicit_mesh_gives_the_same_logits():
    model = build()
    expected = forward(model, INPUTS, TARGETS)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        logits = forward(model, *jax.device_put((INPUTS, TARGETS), PartitionSpec("x")))
    np.testing.assert_allclose(logits, expected, atol=1e-5)


class Scale(nnx.Module):
    def __init__(self, config, *, by, rngs):
        self.by = by

    def __call__(self, x, *_):
        return x * self.by


class NoMixing(AttentionCore):
    def __call__(self, q, k, v, **options):
        return jnp.zeros_like(q)


@pytest.mark.parametrize(
    ("path", "replacement", "silenced"),
    [
        ("mlp", ModuleSpec(Scale, {"by": 0}), "mlp.linear_fc2"),
        ("pre_mlp_layernorm", ModuleSpec(Scale, {"by": 0}), "mlp.linear_fc2"),
        ("self_attention.core_attention", NoMixing, "self_attention.linear_proj"),
    ],
)
def test_one_part_of_one_layer_can_be_replaced_even_under_scan(path, replacement, silenced):
    layer = specs.encoder_model_with_local_spec()
    encoder = TransformerBlockSubmodules([layer, layer.with_submodule(path, replacement)])
    weights = named_leaves(nnx.state(build()))
    weights[f"encoder.layers.1.{silenced}.kernel"] *= 0
    logits = forward(build(stacks=(encoder, None), scan_layers=True), INPUTS, TARGETS)
    expected = definition.logits(T5_1_1, weights, INPUTS[0], TARGETS[0])
    np.testing.assert_allclose(logits[0], expected, atol=2e-5)


def test_the_eight_spec_functions_choose_the_core():
    fused = "transformer_engine"
    for stack in ("encoder", "decoder"):
        for family, layer_family, options, core in [
            ("local", "local", {}, AttentionCore),
            (fused, f"{fused}_default", {}, FlashCore),
            (fused, f"{fused}_default", {"core": "fused_softmax"}, FusedSoftmaxCore),
        ]:
            layer = getattr(specs, f"{stack}_model_with_{layer_family}_spec")(**options)
            block = getattr(specs, f"get_t5_{stack}_with_{family}_block_spec")(3, **options)
            assert block.layer_specs == [layer] * 3
            assert layer.submodules.self_attention.submodules.core_attention is core
            assert (layer.submodules.cross_attention is None) == (stack == "encoder")


def test_a_layer_stands_alone_and_a_bad_spec_is_named():
    spec = specs.decoder_model_with_local_spec()
    layer = nnx.eval_shape(lambda: build_module(spec, T5_1_1.layer_config(), rngs=nnx.Rngs(0)))
    x, context = jnp.ones((2, 5, 16)), AttentionContext(memory=jnp.ones((2, 7, 16)))
    assert jax.eval_shape(lambda layer: layer(x, context), layer).shape == x.shape
    with pytest.raises(ValueError, match="Did you mean 'mlp'"):
        spec.with_submodule("mpl", Scale)
    with pytest.raises(ValueError, match="decoder_spec has no cross attention"):
        build(stacks=(None, specs.encoder_model_with_local_spec()))
    with pytest.raises(ValueError, match="encoder_spec has 5 layers"):
        build(stacks=(specs.get_t5_encoder_with_local_block_spec(5), None))


def test_pallas_is_imported_only_for_a_fused_spec():
    program = """
import sys, jax, jax.numpy as jnp
from flax import nnx
from tpuframe.models.t5 import T5, T5Config, specs
ids = jnp.ones((1, 4), int)
jax.eval_shape(lambda: T5(T5Config.preset("tiny"), rngs=nnx.Rngs(0))(ids, ids))
print("jax.experimental.pallas" in sys.modules)
specs.encoder_model_with_transformer_engine_default_spec()
print("jax.experimental.pallas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"False", b"True"]


# As transformers counts them for the published checkpoints.
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("t5-small", 60_506_624),
        ("t5-base", 222_903_552),
        ("t5-large", 737_668_096),
        ("t5-3b", 2_851_598_336),
        ("t5-11b", 11_307_321_344),
        ("t5-1.1-small", 76_961_152),
        ("t5-1.1-base", 247_577_856),
        ("t5-1.1-large", 783_150_080),
        ("t5-1.1-xl", 2_849_757_184),
        ("t5-1.1-xxl", 11_135_332_352),
        ("mt5-small", 300_176_768),
        ("mt5-base", 582_401_280),
        ("byt5-small", 299_637_760),
        ("byt5-base", 581_653_248),
    ],
)
def test_presets_have_their_published_size(name, count):
    assert T5Config.preset(name).num_parameters == count


@pytest.mark.parametrize("config", [T5_1_0, T5_1_1])
def test_the_parameter_count_is_the_models(config):
    assert sum(x.size for x in jax.tree.leaves(nnx.state(build(config)))) == config.num_parameters


def test_initial_weights_have_t5s_scales_and_the_first_loss_is_near_chance():
    sizes = {"d_model": 128, "d_ff": 512, "d_kv": 16, "vocab_size": 400, "num_encoder_layers": 1}
    config = dataclasses.replace(T5_1_1, **sizes)
    model = jit(lambda: T5(config, rngs=nnx.Rngs(0)))()
    weights = named_leaves(nnx.state(model))
    for name, deviation in {
        "embedding.table": 1,
        "lm_head": 128**-0.5,
        "decoder.layers.0.cross_attention.linear_q.kernel": (128 * 16) ** -0.5,
        "decoder.layers.0.self_attention.linear_k.kernel": 128**-0.5,
        "encoder.layers.0.self_attention.linear_proj.kernel": 48**-0.5,
        "encoder.layers.0.mlp.linear_fc2.kernel": 512**-0.5,
    }.items():
        assert np.std(np.asarray(weights[name])) == pytest.approx(deviation, rel=0.05), name
    loss = -jax.nn.log_softmax(forward(model, INPUTS, TARGETS)).mean()
    assert np.log(400) < loss < np.log(400) + 0.8
