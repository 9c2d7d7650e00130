"""The programs of `generate` as one function, to lower or compile for devices that are not here."""

import jax
import jax.numpy as jnp

from tpuframe.generation import decode_loop
from tpuframe.generation.decoding import SearchValues
from tpuframe.generation.search import Search
from tpuframe.parallel.sharding import batch_shards


def one_batch(config, length=16):
    search = Search(length, start_id=0, stop_ids=(1,), beams=config.beams, top_k=config.top_k)

    def generate(model, ids):
        encoded = decode_loop.encode(model, search, ids, (ids != 0).astype(jnp.int32))
        shapes = decode_loop.DecodeShapes(
            search, jax.ShapeDtypeStruct(ids.shape, ids.dtype), length
        )
        taken = jnp.zeros(batch_shards(jax.sharding.get_abstract_mesh()), jnp.int32)
        queue = decode_loop.Queue(encoded, jnp.arange(len(ids)), taken)
        values = decode_loop.RunTimeValues(SearchValues.of(config, 0, length), jnp.bool_(True))
        slots = decode_loop.empty_slots(model, shapes)
        return decode_loop.decode(model, shapes, slots, queue, values, {})[2]

    return generate
