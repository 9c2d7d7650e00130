"""Named eval sets and several references, in training."""

import pytest

from tests.models.t5.tiny_checkpoints import byte_ids, reference_greedy, write_checkpoint
from tests.tasks.text.test_fine_tuning import ONE_DEVICE, TENSORS, mean_loss, tpuframe, write_pairs
from tpuframe.checkpoint.metrics_log import read_metrics
from tpuframe.data import load_tokenizer
from tpuframe.storage import to_path


@pytest.mark.slow
def test_each_set_has_its_own_figures_from_its_own_first_examples(tmp_path):
    def output(text):
        ids = reference_greedy(TENSORS, byte_ids(text), 3)
        return load_tokenizer("bytes").decode(ids, sentinels=False)

    a = [("a", "no"), ("a", output("a")), ("b", output("b")), ("c", "not scored")]
    b = [("d", output("d")), ("e", "a wrong one"), ("f", "not scored")]
    paths = [write_pairs(tmp_path / f"{name}.jsonl", x) for name, x in (("a", a), ("b", b))]
    settings = (
        f"model.pretrained={write_checkpoint(tmp_path / 'model', TENSORS)} data.train={paths[0]} "
        f"run_dir={tmp_path / 'run'} train.steps=1 optimizer.learning_rate=1e-12 eval.samples=0 "
        "eval.metrics=exact_match eval.max_examples=2 generate.max_new_tokens=3 "
        "tpu.mixed_precision=false train.global_batch_size=4"
    )
    sets = f"data.eval=[{{path: {paths[0]}, name: a}}, {{path: {paths[1]}, name: b}}]"
    tpuframe("train", "finetune", sets, *settings.split(), *ONE_DEVICE)
    line = list(read_metrics(to_path(tmp_path / "run")))[-1]
    for prefix, pairs, score in (("a_", a, 100), ("b_", b, 50), ("", a + b, 75)):
        assert line[f"eval_{prefix}loss"] == pytest.approx(mean_loss(TENSORS, pairs), rel=1e-4)
        assert line[f"eval_{prefix}exact_match"] == score
