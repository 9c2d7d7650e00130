"""Distillation: a small T5 learns a frozen teacher's distribution over each target token.

python examples/distil.py --train corpus.jsonl --eval held_out.jsonl --out student
tpuframe generate student --text "The <extra_id_0> statement"
"""

import argparse
import contextlib
import time

import jax
import optax
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer, load_pretrained, save_pretrained
from tpuframe.data import DataConfig, EvalBatches, TrainingBatches, load_tokenizer
from tpuframe.models.t5 import T5, T5Config

INPUTS = "input_ids", "decoder_input_ids", "input_segment_ids", "decoder_segment_ids"


class Distillation:
    # The teacher gets no gradient and no optimizer state, and a run directory stores it once.
    trainable = nnx.All(nnx.Param, nnx.PathContains("student"))

    def __init__(self, teacher: str, layers: int, temperature: float) -> None:
        self.teacher, self.layers, self.temperature = teacher, layers, temperature

    def build(self, rngs: nnx.Rngs) -> nnx.Dict:
        teacher = load_pretrained(self.teacher)
        depths = {"num_encoder_layers": self.layers, "num_decoder_layers": self.layers}
        config = T5Config.preset("tiny", vocab_size=teacher.config.vocab_size, **depths)
        return nnx.Dict(teacher=teacher, student=T5(config, rngs=rngs))

    def loss(self, models: nnx.Dict, batch: dict, key: jax.Array | None) -> Loss:
        inputs = [batch[name] for name in INPUTS]
        teacher = jax.nn.log_softmax(models.teacher(*inputs) / self.temperature)
        student = jax.nn.log_softmax(models.student(*inputs, key) / self.temperature)
        # The factor keeps the gradient's size the same at any temperature.
        losses = self.temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)
        agrees = student.argmax(-1) == teacher.argmax(-1)
        real = batch["decoder_segment_ids"] != 0
        return Loss(losses.sum(where=real), real.sum(), {"agreement": agrees.sum(where=real)})


def main(argv: list[str] | None = None, tpu: TPUConfig | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="google-t5/t5-small")
    parser.add_argument("--train", default="builtin:python_docs", help="any file of documents")
    parser.add_argument("--eval", default="builtin:python_docs_eval")
    parser.add_argument("--run-dir", help="where to save, and to resume from")
    parser.add_argument("--out", default=time.strftime("runs/student-%Y%m%d-%H%M%S"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2, help="in each of the student's stacks")
    parser.add_argument("--temperature", type=float, default=2.0)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    args = parser.parse_args(argv)

    # Span corruption, which is the default objective.
    data = DataConfig(train=args.train, eval=args.eval, input_length=args.length)
    tokenizer = load_tokenizer(args.teacher)
    held_out = EvalBatches(data, tokenizer, batch_size=args.batch_size)
    batches = TrainingBatches(data, tokenizer, seed=0, global_batch_size=args.batch_size)
    task = Distillation(args.teacher, args.layers, args.temperature)
    optimizer = optax.adam(args.learning_rate)
    trainer = Trainer(task, optimizer, tpu, args.run_dir, train=TrainConfig(steps=args.steps))

    print(f"Held-out divergence before: {trainer.evaluate(held_out)['loss']:.3f}")
    with contextlib.closing(batches):
        for metrics in trainer.steps(batches):
            if metrics["step"] % 10 == 0:
                print("step {step}: loss {loss:.3f}, agreement {agreement:.3f}".format(**metrics))
    print(f"Held-out divergence after: {trainer.evaluate(held_out)['loss']:.3f}")
    save_pretrained(trainer.model.student, tokenizer, args.out, data=data)
    print(f"The student is in {args.out}, for the commands, pipeline and transformers.")
    return trainer


if __name__ == "__main__":
    main()
