"""T5's entry in the registry."""

from flax import nnx

from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig, with_adapters
from tpuframe.models.family import Family, SpecName
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.config_json import MODEL_TYPES
from tpuframe.models.t5.cost import row_work
from tpuframe.models.t5.model import T5
from tpuframe.models.t5.specs import block_specs
from tpuframe.models.t5.weights import from_transformers, to_transformers


def build(
    config: T5Config, spec: SpecName, execution: Execution, lora: LoraConfig, rngs: nnx.Rngs
) -> T5:
    stacks = block_specs(spec, config.num_encoder_layers, config.num_decoder_layers)
    encoder, decoder = (with_adapters(stack, lora) for stack in stacks)
    return T5(config, encoder, decoder, execution=execution, rngs=rngs)


FAMILY = Family(T5Config, build, row_work, tuple(MODEL_TYPES), from_transformers, to_transformers)
