"""Small stacks with seeded weights, made without compiling anything."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpuframe.training.weights import named_leaves

jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def seeded(create):
    """The model of `create(rngs)`, with weights that depend only on their names."""
    graph, state = nnx.split(nnx.eval_shape(lambda: create(nnx.Rngs(0))))

    def value(name, x):
        random = np.random.default_rng(list(name.encode()))
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(random.integers(1000))
        is_positive = name.endswith((".var", ".count"))
        values = np.ones(x.shape) if is_positive else random.normal(0, 0.4, x.shape)
        return jnp.asarray(np.asarray(values, x.dtype))

    values = [value(name, x) for name, x in named_leaves(state).items()]
    return nnx.merge(graph, jax.tree.structure(state).unflatten(values))
