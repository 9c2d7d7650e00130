import jax.numpy as jnp
import numpy as np
from flax import nnx

from tpuframe.layers import LayerConfig, TransformerBlock, TransformerBlockSubmodules
from tpuframe.layers.lora import LoraConfig, with_adapters
from tpuframe.models.t5 import specs


def test_an_adapter_wraps_the_linear_layer_that_the_spec_names():
    def biased(config, inputs, outputs, *, rngs, **_):
        return nnx.Linear(inputs, outputs, bias_init=nnx.initializers.ones, rngs=rngs)

    layer = specs.encoder_model_with_local_spec().with_submodule("self_attention.linear_q", biased)
    spec = with_adapters(TransformerBlockSubmodules([layer]), LoraConfig(rank=2, targets=("q",)))
    block = TransformerBlock(LayerConfig(4, 4, 2, 2), submodules=spec, rngs=nnx.Rngs(0))
    linear = nnx.clone(block).layers[0].self_attention.linear_q
    assert set(nnx.state(linear)) == {"kernel", "bias", "lora_a", "lora_b"}
    linear.lora_b[...] = jnp.arange(8.0).reshape(2, 4)
    x = np.arange(4.0)[None]
    merged = linear.kernel[...] + 8 * linear.lora_a[...] @ linear.lora_b[...]
    np.testing.assert_allclose(linear(jnp.asarray(x)), x @ merged + 1, rtol=1e-5)
