"""A loss in chunks, against the same function called whole on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tpuframe import create_mesh
from tpuframe.layers import Embed, Execution, LayerConfig
from tpuframe.layers.dense import Dense
from tpuframe.layers.loss_chunks import chunks_for, map_tokens

RANDOM = np.random.default_rng(0)
HIDDEN = RANDOM.normal(size=(8, 7, 16)).astype(np.float32)
TARGETS = RANDOM.integers(64, size=(8, 7))
WEIGHTS = RANDOM.normal(size=(2, 8, 7)).astype(np.float32)
MESHES = [{"data": 8}, {"data": 2, "fsdp": 2, "tensor": 2}]


def sizes(**execution):
    return LayerConfig(16, 16, 8, 2, execution=Execution(**execution))


def head(seed, **execution):
    options = {"logical_axes": ("embed", "vocab"), "kernel_init": nnx.initializers.normal(0.5)}
    return Dense(sizes(**execution), 16, 64, rngs=nnx.Rngs(seed), **options)


def distill(chunks, **execution):
    """Each token's log-probability and KL from a teacher, and the gradients of a sum of them."""

    def objective(student, hidden, temperature, teacher):
        def per_token(hidden, targets):
            own, taught = (
                jax.nn.log_softmax(model(hidden).astype(jnp.float32) / temperature)
                for model in (student, teacher)
            )
            chosen = jnp.take_along_axis(own, targets[..., None], -1)[..., 0]
            return {"log_p": chosen, "kl": jnp.sum(jnp.exp(taught) * (taught - own), -1)}

        found = map_tokens(
            per_token,
            chunks,
            hidden,
            jnp.asarray(TARGETS),
            models=[student, teacher],
            gradient_dtype=student.execution.gradient_dtype,
        )
        return jnp.sum(found["log_p"] * WEIGHTS[0] + found["kl"] * WEIGHTS[1]), found

    differentiate = jax.jit(jax.grad(objective, (0, 1, 2), has_aux=True))
    return jax.tree.leaves(differentiate(head(0, **execution), HIDDEN, 2.0, head(1, **execution)))


@pytest.mark.parametrize(
    ("axes", "chunks"), [(MESHES[0], 3), (MESHES[0], 100), (MESHES[1], 4), ({"tensor": 8}, 5)]
)
def test_values_and_gradients_do_not_depend_on_the_chunks_or_the_mesh(axes, chunks):
    expected = distill(1)
    with jax.set_mesh(create_mesh(axes=axes)):
        found = distill(chunks)
    for ours, whole in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-5)


def test_bfloat16_gradients_stay_close():
    execution = {"dtype": jnp.bfloat16, "gradient_dtype": jnp.bfloat16}
    expected = distill(1)
    with jax.set_mesh(create_mesh(axes=MESHES[1])):
        found = distill(7, **execution)
    for ours, whole in zip(found, expected, strict=True):
        assert ours.dtype == jnp.float32
        assert np.linalg.norm(ours - whole) < 0.03 * np.linalg.norm(whole)


def test_the_default_follows_the_bytes_of_one_devices_logits():
    two_gib = 16, 128, 2**18
    assert chunks_for(1, (16, 114, 32128)) == 1
    assert [chunks_for(setting, two_gib) for setting in (0, 1, 2, 9)] == [1, 4, 2, 9]
    with jax.set_mesh(create_mesh(axes={"fsdp": 2, "tensor": 4})):
        assert chunks_for(1, two_gib) == 1
        assert chunks_for(1, (16, 1024, 2**18)) == 4


@pytest.mark.parametrize("axes", [{"fsdp": 8}, MESHES[1]])
@pytest.mark.parametrize("vocab_size", [16, 64], ids=["gathered", "split"])
def test_an_embedding_gives_its_rows_and_their_gradient_on_a_mesh(axes, vocab_size):
    ids = TARGETS % 16
    embed = Embed(sizes(), vocab_size, rngs=nnx.Rngs(0))
    table, expected = np.asarray(embed.table[...]), np.zeros((vocab_size, 16))
    np.add.at(expected, ids, HIDDEN)

    @jax.jit
    def rows_and_gradient(embed, ids):
        rows, backward = jax.vjp(lambda embed: embed(ids), embed)
        return rows, backward(HIDDEN)[0].table[...], embed(ids + vocab_size)

    with jax.set_mesh(create_mesh(axes=axes)):
        rows, gradient, outside = rows_and_gradient(jax.tree.map(np.asarray, embed), ids)
    np.testing.assert_array_equal(rows, table[ids])
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert np.isnan(outside).all()
