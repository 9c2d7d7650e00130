"""Models that were trained in other ways: in memory, and in a custom task's run."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from tests.models.t5.tiny_checkpoints import FAST_COMPILE
from tests.use.support import BASE, MACHINE, tpuframe
from tpuframe import Job, Loss, create_mesh, load_pretrained, load_weights, save_pretrained
from tpuframe.data import DataConfig, TrainingBatches, load_tokenizer
from tpuframe.errors import UserError
from tpuframe.layers import Execution, RoPE, layer_spec
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.registry import get_family
from tpuframe.models.stock import stock_architecture
from tpuframe.models.t5 import T5, GenerationConfig
from tpuframe.pretrained.input_format import read_input_format
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout, named_leaves

IDS = np.array([[5, 48, 49, 7, 1]])


def weights(model):
    return jax.device_get(named_leaves(nnx.state(model)))


def abstract(build):
    return nnx.eval_shape(lambda: build(nnx.Rngs(0)))


@pytest.fixture(scope="module")
def model():
    return load_pretrained(BASE)


def test_it_writes_what_export_does_from_a_sharded_model(tmp_path):
    sharded = load_pretrained(BASE, mesh=create_mesh(axes={"fsdp": 4, "tensor": 2}))
    save_pretrained(sharded, load_tokenizer(BASE), folder := tmp_path / "model")
    folder.rename(tmp_path / "saved")
    tpuframe("export", BASE, folder)
    exported, saved = ({x.name: x.read_bytes() for x in f.iterdir()} for f in tmp_path.iterdir())
    assert exported == saved


def test_it_keeps_a_format_and_settings_and_never_overwrites(model, tmp_path):
    data = DataConfig(objective="seq2seq", prefix="small: ", input_length=40)
    save_pretrained(model, BASE, tmp_path, data=data, generate=GenerationConfig(beams=3))
    assert read_input_format(str(tmp_path)).data_config.prefix == "small: "
    assert '"num_beams": 3' in (tmp_path / "generation_config.json").read_text()
    with pytest.raises(UserError, match="is in use"):
        save_pretrained(model, BASE, tmp_path)


def test_adapters_and_their_rows_are_merged(model, tmp_path):
    task = TextTask(model.config, lora=LoraConfig(2), added_ids=(48, 49))
    layout, rng = ModelLayout(task.build, create_mesh()), np.random.default_rng(0)
    arrays = {n: rng.normal(0, 0.1, x.shape).astype("f") for n, x in layout.shapes.items()}
    adapted = layout.merge(jax.tree.map(jax.numpy.asarray, arrays | weights(model)))
    save_pretrained(adapted, BASE, tmp_path)
    logits = jax.jit(lambda model: model(IDS, IDS), compiler_options=FAST_COMPILE)
    np.testing.assert_allclose(logits(load_pretrained(tmp_path)), logits(adapted), atol=1e-4)


def test_an_encoder_alone_is_saved_as_one(model, tmp_path):
    save_pretrained(model.without_decoder(), BASE, tmp_path)
    np.testing.assert_equal(weights(load_pretrained(tmp_path)), weights(model.without_decoder()))


@pytest.mark.parametrize("name", ["t5", "umt5", "t5gemma", "t5gemma2"])
def test_every_familys_model_is_known_whatever_its_kernels_and_precision(name):
    family = get_family(name)
    depths = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    config = family.config.preset(next(iter(family.config.presets)), **depths)
    execution = Execution(dtype=jax.numpy.bfloat16, scan_layers=True)
    build = functools.partial(family.build, config, "flash", execution, LoraConfig(4))
    model = abstract(build)
    assert stock_architecture(model) == config
    assert stock_architecture(model.without_decoder()).num_decoder_layers == 0


class Sharpened(T5):
    def logits(self, hidden):
        return 2 * super().logits(hidden)


class WithHead(T5):
    def __init__(self, config, rngs):
        super().__init__(config, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda c, r: nnx.Dict(student=T5(c, rngs=r)), "Give its part model.student"),
        (lambda c, r: nnx.Linear(2, 2, rngs=r), "no model of a known family"),
        (lambda c, r: T5(c, layer_spec("local", rope=RoPE()), rngs=r), "layers.0.self_attention"),
        (lambda c, r: Sharpened(c, rngs=r), "in its class"),
        (WithHead, "in head.bias"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(model, build, message, tmp_path):
    with pytest.raises(UserError, match=message):
        save_pretrained(abstract(functools.partial(build, model.config)), BASE, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_another_models_tokenizer_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="the tokenizer has 384 ids"):
        save_pretrained(model, "bytes", tmp_path)


class Shrinking:
    """A loss that costs next to nothing to compile."""

    def __init__(self, trains):
        self.trainable = nnx.All(nnx.Param, nnx.Any(*map(nnx.PathContains, trains.split())))

    def build(self, rngs):
        return nnx.Dict(head=nnx.Linear(2, 2, rngs=rngs), student=load_pretrained(BASE))

    def loss(self, models, batch, key):
        return Loss((models.student.embedding.table[...] ** 2).sum(), 1)


def make_job(context):
    batches = ({"x": np.zeros(context.global_batch_size)} for _ in range(9))
    if file := context.args.get("data"):
        data = DataConfig(train=file, objective="seq2seq", prefix="small: ", input_length=16)
        size = context.global_batch_size
        batches = TrainingBatches(data, load_tokenizer(BASE), seed=0, global_batch_size=size)
    return Job(task=Shrinking(context.args["trains"]), batches=batches)


def train_custom(tmp_path, *words):
    (config := tmp_path / "custom.yaml").write_text(f"task: {__name__}:make_job")
    settings = "train.steps=1", "optimizer.name=adamw", "optimizer.warmup_steps=0", *MACHINE
    tpuframe("train", config, f"run_dir={tmp_path}/run", *settings, *words)
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [False, True])
def test_the_commands_take_a_custom_tasks_text_model(model, tmp_path, has_data):
    (pairs := tmp_path / "pairs.csv").write_text("input,target\nriver,stone\n")
    words = [f"task_args.data={pairs}"] * has_data
    run = train_custom(tmp_path, "task_args.trains=table", *words)
    tpuframe("export", run, out := tmp_path / "export")
    found, saved = weights(load_pretrained(out)), load_weights(run)
    np.testing.assert_equal(found, {name: np.asarray(saved[f"student.{name}"]) for name in found})
    assert not np.array_equal(found["embedding.table"], weights(model)["embedding.table"])
    assert load_tokenizer(out).fingerprint == load_tokenizer(BASE).fingerprint
    assert read_input_format(str(out)).data_config.prefix == "small: " * has_data
    if not has_data:
        printed = [
            tpuframe("generate", x, "--json", "--text=river", *MACHINE)[0] for x in (run, out)
        ]
        assert printed[0] == printed[1]
        tpuframe("embed", run, pairs, "--out", tmp_path / "vectors.jsonl", *MACHINE)


@pytest.mark.slow
def test_a_run_that_trains_more_than_a_text_model_is_told_the_remedy(tmp_path):
    run = train_custom(tmp_path, "task_args.trains=table head")
    assert "tpuframe.save_pretrained" in tpuframe("export", run, tmp_path / "out", status=2)[1]
