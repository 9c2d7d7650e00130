"""The programs of `generate` as one function, to lower or compile for devices that are not here."""

import jax
import jax.numpy as jnp

from tpuframe.generation import decoder
from tpuframe.generation.search import Search


def one_batch(config, length=16):
    search = Search(config, length, start_id=0, stop_ids=(1,))

    def generate(model, ids):
        queue = decoder.read_inputs(model, search, ids, (ids != 0).astype(jnp.int32))
        slots = decoder.empty_slots(model, (search, jax.ShapeDtypeStruct(ids.shape, ids.dtype)))
        scalars = jnp.uint32(0), jnp.int32(length), jnp.bool_(True)
        return decoder.decode(model, search, slots, queue, jnp.arange(len(ids)), *scalars)[1]

    return generate
