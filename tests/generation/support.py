"""The programs of `generate` as one function, to lower or compile for devices that are not here."""

import jax
import jax.numpy as jnp

from tpuframe.generation import decoder
from tpuframe.generation.search import Search
from tpuframe.parallel.sharding import batch_shards


def one_batch(config, length=16):
    search = Search(config, length, start_id=0, stop_ids=(1,))

    def generate(model, ids):
        queue = decoder.read_inputs(model, search, ids, (ids != 0).astype(jnp.int32))
        room = decoder.Room(search, jax.ShapeDtypeStruct(ids.shape, ids.dtype), length)
        taken = jnp.zeros(batch_shards(jax.sharding.get_abstract_mesh()), jnp.int32)
        scalars = jnp.uint32(0), jnp.int32(length), jnp.bool_(True)
        arguments = {}, queue, jnp.arange(len(ids)), taken, *scalars
        return decoder.decode(model, room, decoder.empty_slots(model, room), *arguments)[2]

    return generate
