"""What an objective's loss is given beside the model and the batch, and the parts it can use."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tpuframe.generation.sampling import Outputs
from tpuframe.layers.loss import TokenLosses, token_losses
from tpuframe.layers.loss_chunks import chunks_for, map_tokens
from tpuframe.parallel.sharding import constrain
from tpuframe.training.task import Loss

Result = TypeVar("Result")


class Encoded(NamedTuple):
    """Inputs as the decoder attends to them."""

    #: [rows, input length, d_model]
    states: jax.Array
    #: [rows, input length]
    segment_ids: jax.Array


@dataclasses.dataclass(frozen=True)
class LossContext:
    """The settings of one step. Its methods run a model with them, on packed rows."""

    #: None in evaluation, which turns dropout off.
    dropout_key: jax.Array | None = None
    #: [rows, examples_per_row], in a repacked batch: dropout follows the example, not its row.
    example_ids: jax.Array | None = None
    #: The most examples that a row can hold.
    examples_per_row: int = 1
    z_loss: float = 0.0
    label_smoothing: float = 0.0
    loss_chunks: int = 1
    gradient_dtype: DTypeLike = jnp.float32
    #: The teacher, or for an objective that `needs_reference` the model as it started.
    frozen: Any = None

    def cross_entropy(self, model: Any, batch: Mapping[str, jax.Array]) -> Loss:
        """The usual loss, over the target tokens of a batch with `Objective`'s own features."""
        hidden = self.hidden_states(model, batch)
        weights = (batch["decoder_segment_ids"] != 0).astype(jnp.float32)

        def losses_of(hidden: jax.Array, targets: jax.Array) -> TokenLosses:
            return token_losses(model.logits(hidden), targets, self.z_loss, self.label_smoothing)

        losses = self.map_tokens(losses_of, [model], hidden, batch["target_ids"])
        with jax.named_scope("logits_and_loss"):
            total, cross_entropy = (jnp.sum(each * weights) for each in losses)
        metrics = {"loss": cross_entropy}
        if self.dropout_key is not None:
            metrics["tokens"] = weights.sum() + jnp.count_nonzero(batch["input_segment_ids"])
        return Loss(total, weights.sum(), metrics)

    def hidden_states(self, model: Any, batch: Mapping[str, jax.Array]) -> jax.Array:
        """The decoder's output, [rows, length, d_model], for `Objective`'s own features."""
        return model.hidden_states(
            batch["input_ids"],
            batch["decoder_input_ids"],
            batch["input_segment_ids"],
            batch["decoder_segment_ids"],
            dropout_key=self.dropout_key,
            **self._example_ids,
        )

    def without_dropout(self) -> "LossContext":
        return dataclasses.replace(self, dropout_key=None, example_ids=None)

    def output_log_probs(
        self,
        model: Any,
        input_ids: jax.Array,
        segment_ids: jax.Array,
        outputs: Outputs,
        temperature: float = 1.0,
    ) -> jax.Array:
        """Each token's log-probability in several outputs of each row: [rows, outputs, length].

        Those of padding are 0. The inputs are encoded once. There is no dropout, which would make
        a model differ from an equal one.
        """
        rows, count, length = outputs.ids.shape
        ids, shifted, output_segment_ids = (x.reshape(rows * count, length) for x in outputs)

        def for_each_output(x: jax.Array) -> jax.Array:
            return constrain(x.repeat(count, axis=0), *("batch", "length", None)[: x.ndim])

        def log_probs_of(hidden: jax.Array, targets: jax.Array) -> jax.Array:
            return -token_losses(model.logits(hidden) / temperature, targets).cross_entropy

        repeated = for_each_output(segment_ids)
        if hasattr(model, "decode"):
            states = for_each_output(model.encode(input_ids, segment_ids))
            hidden = model.decode(states, repeated, shifted, output_segment_ids)
        else:  # A family of a user's own need not offer its two stacks apart.
            inputs = for_each_output(input_ids)
            hidden = model.hidden_states(inputs, shifted, repeated, output_segment_ids, None)
        log_probs = self.map_tokens(log_probs_of, [model], hidden, ids)
        return jnp.where(output_segment_ids != 0, log_probs, 0).reshape(rows, count, length)

    def encode(self, model: Any, input_ids: jax.Array, segment_ids: jax.Array) -> Encoded:
        """Runs the encoder on [rows, length] inputs. Any number of targets can share the result."""
        states = model.encode(input_ids, segment_ids, self._key(0), **self._example_ids)
        return Encoded(states, segment_ids)

    def decode(
        self, model: Any, encoded: Encoded, decoder_input_ids: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        """The decoder's output under teacher forcing: [rows, length, d_model]."""
        return model.decode(
            *encoded, decoder_input_ids, segment_ids, self._key(1), **self._example_ids
        )

    def token_log_probs(self, model: Any, hidden: jax.Array, target_ids: jax.Array) -> jax.Array:
        """Each target token's log-probability, [rows, length]. Those of padding mean nothing."""

        def log_probs_of(hidden: jax.Array, targets: jax.Array) -> jax.Array:
            return -token_losses(model.logits(hidden), targets).cross_entropy

        return self.map_tokens(log_probs_of, [model], hidden, target_ids)

    def sum_by_example(self, values: jax.Array, segment_ids: jax.Array) -> jax.Array:
        """Adds up [rows, length] values over each example, to [rows, examples_per_row].

        Padding adds nothing, and a place that holds no example gets 0.
        """
        numbers = jnp.arange(1, self.examples_per_row + 1)
        belongs = segment_ids[:, None, :] == numbers[:, None]  # [rows, examples, length]
        return jnp.where(belongs, values[:, None, :], 0).sum(-1)

    def example_weights(self, segment_ids: jax.Array) -> jax.Array:
        """[rows, examples_per_row]: 1 where `sum_by_example` has an example, and 0 elsewhere."""
        counts = segment_ids.max(axis=1, keepdims=True)
        return (jnp.arange(self.examples_per_row) < counts).astype(jnp.float32)

    def map_tokens(
        self, function: Callable[..., Result], models: list[Any], *arrays: jax.Array
    ) -> Result:
        """`function(*arrays)` in chunks of tokens, so that a whole batch's logits never exist.

        It takes and returns [rows, length, ...] arrays, and may call the `logits` of `models`.
        """
        logits_shape = (*arrays[0].shape[:2], models[0].config.vocab_size)
        chunks = chunks_for(self.loss_chunks, logits_shape)
        with jax.named_scope("logits_and_loss"):
            return map_tokens(
                function, chunks, *arrays, models=models, gradient_dtype=self.gradient_dtype
            )

    @property
    def _example_ids(self) -> dict[str, jax.Array]:
        """As a keyword argument, which a model that is never repacked need not take."""
        return {} if self.example_ids is None else {"example_ids": self.example_ids}

    def _key(self, stack: int) -> jax.Array | None:
        return None if self.dropout_key is None else jax.random.split(self.dropout_key)[stack]
