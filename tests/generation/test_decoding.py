"""Cached decoding against decoding from the start each time, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.generation.support import one_batch
from tests.models.t5.tiny_checkpoints import (
    FAST_COMPILE,
    log_softmax,
    make_tensors,
    reference_greedy,
    reference_logits,
    write_checkpoint,
)
from tpuframe import TPUConfig, create_mesh
from tpuframe.errors import ConfigError, UserError
from tpuframe.generation.batching import bucket
from tpuframe.generation.decoding import SearchValues
from tpuframe.generation.inference import Session
from tpuframe.generation.logits import log_sum_exp, sample, top_k
from tpuframe.layers import Execution
from tpuframe.models.t5 import GenerationConfig, T5Config, generate, load_pretrained
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.sharding import batch_sharding
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout

# Few ids, so that outputs end at many lengths and hold the padding id too.
VOCABULARY = 10
TENSORS = make_tensors(seed=3, vocab_size=VOCABULARY)
INPUTS = [[*np.random.default_rng(n).integers(2, VOCABULARY, n).tolist(), 1] for n in range(13)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), TENSORS, vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def model(folder):
    return load_pretrained(folder)


def run(model, inputs=INPUTS, batch_size=8, seed=0, **settings):
    options = {"batch_size": batch_size, "seed": seed, "compiler_options": FAST_COMPILE}
    return generate(model, inputs, GenerationConfig(**settings), **options)


def drawn(logits, key, **settings):
    config = GenerationConfig(**settings)
    return sample(logits, key, SearchValues.of(config, 0, 1), config.top_k)


def reference_beams(inputs, width, limit, penalty):
    live, finished = [(0.0, [])], []
    for length in range(1, limit + 1):
        candidates = [
            (score + gain, [*ids, token])
            for score, ids in live
            for token, gain in enumerate(
                log_softmax(reference_logits(TENSORS, inputs, [0, *ids])[-1])
            )
        ]
        candidates.sort(reverse=True)
        ended = [c for c in candidates[:width] if c[1][-1] == 1 or length == limit]
        finished += [(score / length**penalty, ids) for score, ids in ended]
        finished = sorted(finished, reverse=True)[:width]
        live = [c for c in candidates if c[1][-1] != 1][:width]
        if len(finished) == width and live[0][0] / length**penalty <= finished[-1][0]:
            break
    return finished[0][1]


def test_cached_logits_equal_full_logits_over_140_steps(model):
    inputs = np.array([[*INPUTS[6], 0, 0]])
    forced = np.random.default_rng(0).integers(0, VOCABULARY, 140)

    def cached(model):
        def step(cache, position):
            ids = jnp.asarray(forced)[position].reshape(1, 1)
            logits, cache = model.decode_step(ids, inputs != 0, cache, position)
            return cache, logits[0, 0]

        cache = model.decoder.start_cache(model.encode(jnp.asarray(inputs)), 1, len(forced))
        return jax.lax.scan(step, cache, jnp.arange(len(forced)))[1]

    logits = jax.jit(cached, compiler_options=FAST_COMPILE)(model)
    np.testing.assert_allclose(logits, reference_logits(TENSORS, INPUTS[6], forced), atol=5e-5)


def test_greedy_at_several_limits_and_lengths_compiles_once(model, caplog):
    expected = [reference_greedy(TENSORS, inputs, 20) for inputs in INPUTS]
    assert {ids[-1] == 1 for ids in expected} == {True, False}
    assert any(0 in ids for ids in expected)
    assert run(model, max_new_tokens=20) == expected
    assert not GenerationConfig(temperature=0, top_k=2).samples
    with jax.log_compiles():
        assert run(model, INPUTS[:7], max_new_tokens=3) == [ids[:3] for ids in expected[:7]]
    assert "decode" not in caplog.text


@pytest.mark.parametrize(("penalty", "axes"), [(1.0, None), (2.0, {"fsdp": 2, "tensor": 2})])
def test_beam_search(folder, model, penalty, axes):
    model = load_pretrained(folder, mesh=create_mesh(axes=axes)) if axes else model
    for limit in (1, 14):
        found = run(model, batch_size=5, beams=3, length_penalty=penalty, max_new_tokens=limit)
        assert found == [reference_beams(inputs, 3, limit, penalty) for inputs in INPUTS]
    assert found != [reference_greedy(TENSORS, inputs, 14) for inputs in INPUTS]
    assert found != [reference_beams(inputs, 3, 14, 0.0) for inputs in INPUTS]


@pytest.mark.exhaustive
def test_slots_that_grow_and_shrink_change_no_output(folder, model):
    rng = np.random.default_rng(0)
    inputs = [rng.integers(1, VOCABULARY, n) for n in rng.permutation([*range(1, 21)] * 2)]
    settings = {"beams": 2, "max_new_tokens": 40}
    expected = run(model, inputs, batch_size=64, **settings)
    assert min(map(len, expected)) < 16 and max(map(len, expected)) > 32
    model = load_pretrained(folder, mesh=create_mesh(axes={"data": 2, "tensor": 4}))
    assert run(model, inputs, batch_size=4, **settings) == expected


def test_penalties_give_the_ids_and_scores_of_transformers(model):
    """From transformers 5.27.1, with a digit for each id."""

    def digits(ids):
        return "".join(map(str, ids))

    settings = {"repetition_penalty": 1.6, "no_repeat_ngram_size": 3, "min_new_tokens": 5}
    found = " ".join(map(digits, run(model, INPUTS[::2], max_new_tokens=14, **settings)))
    assert found == "8264751 8640562341 84662395626201 826471 826401 8626201 8082641"

    settings = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 4}
    config = GenerationConfig(beams=3, length_penalty=0.6, max_new_tokens=14, **settings)
    options = {"batch_size": 3, "n_best": 2, "compiler_options": FAST_COMPILE}
    best, second = zip(*generate(model, INPUTS[::2], config, **options), strict=True)
    assert " ".join(digits(x.ids) for x in best) == "826401 86401 846601 826401 826401 86201 86201"
    found = " ".join(digits(x.ids) for x in second)
    assert found == "826201 869801 8466201 826466201 86201 862001 826401"
    scores = [-2.45668, -1.94733, -1.96607, -2.54413, -2.07812, -2.35403, -2.24737]
    assert [x.score for x in second] == pytest.approx(scores, abs=1e-4)


def test_other_values_of_the_same_settings_compile_nothing(model, caplog):
    settings = {"temperature": 2.0, "top_p": 0.9, "repetition_penalty": 1.2, "max_new_tokens": 10}
    first = run(model, no_repeat_ngram_size=3, **settings)
    with jax.log_compiles():
        others = {"temperature": 0.5, "top_p": 0.6, "repetition_penalty": 2, "max_new_tokens": 9}
        second = run(model, no_repeat_ngram_size=1, **others)
    assert not caplog.text
    assert any(len(set(ids)) < len(ids) for ids in first)
    assert all(len(set(ids)) == len(ids) for ids in second)


def test_a_sessions_one_program_gives_what_each_special_one_does(model, caplog):
    cases = [
        {"max_new_tokens": 20},
        {"temperature": 2.0, "max_new_tokens": 10},
        {"repetition_penalty": 1.6, "no_repeat_ngram_size": 3, "min_new_tokens": 5},
    ]
    configs = [GenerationConfig(**{"max_new_tokens": 14} | settings) for settings in cases]
    options = {"batch_size": 8, "compiler_options": FAST_COMPILE}
    expected = [generate(model, INPUTS, config, **options) for config in configs]
    options["session"] = Session(input_length=24, output_length=40)
    generate(model, [[1]] * 8, GenerationConfig(max_new_tokens=2), **options)
    with jax.log_compiles():
        assert [generate(model, INPUTS, config, **options) for config in configs] == expected
    assert not caplog.text


def test_embeddings_stand_for_ids(model):
    table = np.asarray(model.embedding.table[...])
    found = run(model, [table[ids] for ids in INPUTS[:4]], max_new_tokens=6)
    assert found == [reference_greedy(TENSORS, ids, 6) for ids in INPUTS[:4]]


def test_inherited_settings_give_way_to_written_ones():
    def merged(given, inherited):
        return GenerationConfig.from_mapping(given).with_defaults(inherited, "a model")

    assert merged({"beams": 1}, {"beams": 3, "min_new_tokens": 2}) == GenerationConfig(
        min_new_tokens=2
    )
    assert merged({"top_k": 5}, {"beams": 3}) == GenerationConfig(top_k=5)
    assert merged({"beams": 2}, {"top_p": 0.5}) == GenerationConfig(beams=2)


def test_samples_depend_on_the_seed_and_not_on_the_batch(model):
    settings = {"temperature": 2.0, "max_new_tokens": 10}
    first = run(model, **settings)
    assert run(model, INPUTS[:9], **settings) == first[:9]
    assert run(model, seed=1, **settings) != first
    assert len({tuple(ids) for ids in run(model, INPUTS[:1] * 8, **settings)}) > 4


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(settings, weights):
    draws, expected = 4000, np.divide(weights, sum(weights))
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32), (draws, 1))
    draw = jax.vmap(lambda row, key: drawn(row, key, **settings))
    ids = jax.jit(draw, compiler_options=FAST_COMPILE)(
        logits, jax.random.split(jax.random.key(0), draws)
    )
    shares = np.bincount(ids, minlength=4) / draws
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert not shares[expected == 0].any()


def test_top_p_breaks_ties_by_id():
    draw = jax.vmap(lambda key: drawn(jnp.zeros(8), key, top_p=0.3))
    ids = jax.jit(draw, compiler_options=FAST_COMPILE)(jax.random.split(jax.random.key(0), 99))
    assert set(ids.tolist()) == {0, 1, 2}


def test_log_sum_exp_by_blocks_equals_its_definition():
    scores = np.random.default_rng(0).normal(200, 30, (3, 300)).astype(np.float32)
    scores[1, :140] = scores[2] = -np.inf
    found = jax.jit(jax.vmap(log_sum_exp), compiler_options=FAST_COMPILE)(scores)
    np.testing.assert_allclose(found, np.logaddexp.reduce(scores.astype(float), axis=1), 1e-6)


def test_top_k_by_blocks_equals_a_stable_sort():
    scores = np.random.default_rng(0).integers(0, 900, (20, 2001)).astype(np.float32)
    scores[0, 5:] = -np.inf
    places = jax.jit(jax.vmap(lambda row: top_k(row, 3)[1]), compiler_options=FAST_COMPILE)(scores)
    np.testing.assert_array_equal(places, np.argsort(-scores, kind="stable")[:, :3])


def test_a_slot_is_refilled_as_soon_as_its_input_ends(model):
    steps = []

    def count(logits, ids, positions):
        jax.debug.callback(steps.append, positions)
        return logits

    options = {"batch_size": 2, "compiler_options": FAST_COMPILE, "logits_hook": count}
    found = generate(model, INPUTS, GenerationConfig(max_new_tokens=20), **options)
    jax.effects_barrier()
    ends = [0, 0]
    for ids in reversed(found):  # The longest input goes first.
        ends[np.argmin(ends)] += len(ids)
    assert len(steps) == max(ends)


def test_a_logits_hook_steers_the_output(model):
    def only_threes_then_eos(logits, ids, position):
        wanted = jnp.where((ids == 3).sum(-1) < 2, 3, 1)
        return jnp.where(jnp.arange(VOCABULARY) == wanted[..., None], logits, -jnp.inf)

    options = {"compiler_options": FAST_COMPILE, "logits_hook": only_threes_then_eos}
    assert generate(model, INPUTS[:2], **options) == [[3, 3, 1]] * 2


def test_bad_requests(model):
    assert generate(model, []) == []
    for inputs in ([[]], ["text"], [[3, VOCABULARY]], [[-1]]):
        with pytest.raises(UserError, match=r"inputs\[0\]"):
            generate(model, inputs)
    for settings in ({"beams": 2, "top_k": 3}, {"beams": 11}, {"top_p": 0}, {"temperature": -1}):
        with pytest.raises(ConfigError, match=next(iter(settings))):
            run(model, **settings)


def test_buckets_are_few_and_fit():
    assert all(bucket(length) >= length for length in range(1, 2049))
    assert len({bucket(length) for length in range(1, 2049)}) == 8


@pytest.mark.slow
@pytest.mark.tpu_compiler
@pytest.mark.parametrize("settings", [{"beams": 4}, {"top_k": 8, "top_p": 0.9}], ids=str)
def test_the_loop_compiles_for_v5e(settings):
    tpu = TPUConfig(tpu_version="v5e", pod_topology="2x2")
    mesh = arrange_mesh(tpu, MeshConfig(data=2, tensor=2), offline_devices(tpu))
    config = T5Config.preset("tiny", d_kv=64, num_heads=4, num_encoder_layers=1)
    layout = ModelLayout(TextTask(config, "flash", Execution(dtype=jnp.bfloat16)).build, mesh)
    model = layout.merge(layout.shapes)
    ids = jax.ShapeDtypeStruct((8, 32), jnp.int32, sharding=batch_sharding(mesh))
    with jax.set_mesh(mesh):
        lowered = jax.jit(one_batch(GenerationConfig(**settings))).lower(model, ids)
    program = lowered.compile().as_text()
    assert " while(" in program and "flash_forward" in program
