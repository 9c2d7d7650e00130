"""A one-layer T5 that knows a few words, and three ways to fine-tune it."""

import random

from tests.pretrained.support import CASES, QUICK, tpuframe

__all__ = ["tpuframe"]

BASE = CASES / "no-sentinels/model"
MACHINE = tuple(word for word in QUICK if "mixed_precision" not in word)
WORDS = ["river", "stone", "garden", "winter", "forest", "bridge", "window", "music"]


def _record(rng, word, context_words):
    context = " ".join(rng.choices(WORDS, k=context_words))
    # The targets are longer than the 20 tokens at which transformers stops by default.
    target = " ".join([*rng.choices(WORDS, k=2), *[word] * 20])
    return {"input": word, "context": context, "target": target, "json": f"{{{word}}}<sep>{word}"}


RECORDS = [_record(random.Random(n), word, 2 + 7 * n) for n, word in enumerate(WORDS)]
TRAINING = (
    *QUICK,
    *[
        "train.steps=60",
        "train.global_batch_size=8",
        "optimizer.learning_rate=0.02",
        "train.checkpoint_every=20",
        "data.input_length=32",
        "data.target_length=32",
        "data.repack=false",
        "eval.samples=0",
    ],
)
KINDS = {
    "prefix": ["data.prefix=small yellow: "],
    "template": [
        "data.prefix=small",
        "data.input_template=under {context} quiet {input} jump",
        "data.truncate_field=context",
    ],
    "lora": [
        *("data.input_template={{{input}}}", "data.target_field=json"),
        *('data.added_tokens=["{", "}", "<sep>"]', "lora.rank=8", "lora.targets=[q,k,v,o,mlp]"),
    ],
}
