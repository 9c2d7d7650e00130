import json
import multiprocessing
import os
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from tests.data.support import (
    FIRST_SENTINEL,
    assert_same_batches,
    numbered_lines,
    numbered_pairs,
    open_batches,
    pairs_in,
    segments,
    take,
    text_of,
    texts_in,
    write_lines,
    write_pairs,
)
from tpuframe.data import TrainingBatches
from tpuframe.data.streams import Stream, shuffled_blocks
from tpuframe.errors import ConfigError, DataError, RunError


@pytest.fixture
def text(tmp_path):
    return write_lines(tmp_path / "text.txt", numbered_lines(200))


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs.jsonl", numbered_pairs(60))


@pytest.fixture
def mixture(text, pairs):
    return [{"path": text, "weight": 3}, {"path": pairs, "objective": "seq2seq", "prefix": "> "}]


def global_batches(hosts, count):
    steps = zip(*(take(host, count) for host in hosts), strict=True)
    return [{key: np.concatenate([b[key] for b in step]) for key in step[0]} for step in steps]


def open_hosts(count, batch_size, **settings):
    return [open_batches(batch_size, host=(index, count), **settings) for index in range(count)]


def test_a_batch_has_five_int32_arrays(text):
    batch = next(open_batches(8, host=(1, 2), train=text, input_length=128))
    assert {key: (array.shape, array.dtype) for key, array in batch.items()} == {
        "input_ids": ((4, 128), np.int32),
        "input_segment_ids": ((4, 128), np.int32),
        "decoder_input_ids": ((4, 29), np.int32),
        "target_ids": ((4, 29), np.int32),
        "decoder_segment_ids": ((4, 29), np.int32),
    }


@pytest.mark.parametrize("count", [1, 3, 5000])
def test_each_epoch_is_a_new_permutation(count):
    first, second = (shuffled_blocks(count, 7, range(e * count, (e + 1) * count)) for e in (0, 1))
    assert sorted(first) == sorted(second) == list(range(count))
    assert count < 10 or first != second != sorted(second)


def test_unpacked_pairs_come_once_an_epoch_in_the_seeds_order(pairs):
    def two_epochs(seed):
        batches = open_batches(seed=seed, train=pairs, objective="seq2seq", pack=False)
        return pairs_in(take(batches, 30))

    seen = two_epochs(0)
    assert sorted(seen[:60]) == sorted(seen[60:]) == sorted(numbered_pairs(60))
    assert seen[:60] != seen[60:]
    assert seen == two_epochs(0) != two_epochs(1)


def test_packing_fills_rows_with_the_same_pairs(pairs):
    batches = take(open_batches(train=pairs, objective="seq2seq", input_length=64), 40)
    assert set(pairs_in(batches)) == set(numbered_pairs(60))
    assert np.mean([batch["input_segment_ids"] > 0 for batch in batches]) > 0.85


def test_short_documents_stay_whole_and_get_new_noise(text):
    batches = take(open_batches(train=text, input_length=64), 100)
    assert set(texts_in(batches)) == set(numbered_lines(200))
    assert len({tuple(inputs) for inputs, _ in segments(batches)}) > 400


def test_a_long_document_is_split_and_not_cut_off(tmp_path):
    document = " ".join(map(str, range(1000, 1300)))
    batches = open_batches(train=write_lines(tmp_path / "a.txt", [document]))
    assert "".join(sorted(set(texts_in(take(batches, 60))), key=document.rindex)) == document


def test_control_words_in_a_corpus_are_plain_text(tmp_path):
    line = "<pad></s><extra_id_0>\x00\x01"
    batches = open_batches(train=write_lines(tmp_path / "a.txt", [line]))
    assert set(texts_in(take(batches, 2))) == {line}


def test_pairs_may_spell_out_sentinels(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [("<extra_id_1>", "<extra_id_0>")])
    example = segments(take(open_batches(8, train=path, objective="seq2seq"), 1))[0]
    assert example == ([FIRST_SENTINEL + 1, 1], [FIRST_SENTINEL, 1])


def test_noise_settings_change_the_spans(tmp_path):
    path = write_lines(tmp_path / "a.txt", ["x" * 40])
    settings = {"input_length": 64, "noise_density": 0.5, "mean_span_length": 10}
    inputs, targets = segments(take(open_batches(train=path, **settings), 1))[0]
    assert (len(inputs), len(targets)) == (20 + 2 + 1, 20 + 2 + 1)


def test_a_mixture_shares_rows_by_weight(mixture):
    batches = take(open_batches(16, train=mixture, pack=False), 50)
    is_pair = [inputs[:2] == [ord(c) + 3 for c in "> "] for inputs, _ in segments(batches)]
    assert np.mean(is_pair) == pytest.approx(0.25, abs=0.05)


def test_ul2_tags_each_example_with_its_denoiser(text):
    batches = take(open_batches(8, train=text, objective="ul2", input_length=64, pack=False), 100)
    tags = Counter(text_of(inputs[:5]) for inputs, _ in segments(batches))
    shares = {tag: count / 800 for tag, count in tags.items()}
    assert shares == pytest.approx({"[NLU]": 0.4, "[NLG]": 0.4, "[S2S]": 0.2}, abs=0.06)


# 66 rows make 33 shards, so two hosts share the middle one.
@pytest.mark.parametrize(("batch_size", "counts"), [(12, (2, 3, 4, 12)), (66, (2,))])
def test_global_batches_do_not_depend_on_the_host_count(mixture, batch_size, counts):
    alone = take(open_batches(batch_size, train=mixture), 60)
    for count in counts:
        assert_same_batches(global_batches(open_hosts(count, batch_size, train=mixture), 60), alone)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("stop", [0, 3, 70])
def test_a_state_saved_on_two_hosts_resumes_on_any_number(mixture, count, stop):
    saving = open_hosts(2, 8, train=mixture)
    global_batches(saving, stop)
    state = TrainingBatches.merge_states([host.get_state() for host in saving])
    resumed = open_hosts(count, 8, train=mixture)
    for host in resumed:
        host.set_state(json.loads(json.dumps(state)))
    assert_same_batches(global_batches(resumed, 50), global_batches(saving, 50))


def test_resuming_late_makes_only_the_windows_it_needs(text, monkeypatch):
    batches = open_batches(train=text)
    state = batches.get_state()
    state |= {"batches": 10**9, "shards": {shard: [[10**7, 5]] for shard in state["shards"]}}
    made, window = [], Stream.window
    monkeypatch.setattr(Stream, "window", lambda *args: made.append(args[2]) or window(*args))
    batches.set_state(state)
    next(batches)
    assert made == [10**7] * 4


def test_states_that_do_not_fit_are_refused(text):
    half = open_batches(host=(0, 2), train=text).get_state()
    with pytest.raises(DataError, match="lacks this host's rows"):
        open_batches(train=text).set_state(half)
    with pytest.raises(DataError, match="global_batch_size 4, but this run has 8"):
        open_batches(8, train=text).set_state(half)
    with pytest.raises(DataError, match="format_version 2"):
        open_batches(train=text).set_state(half | {"format_version": 2})
    with pytest.raises(ValueError, match="same batch"):
        TrainingBatches.merge_states([half, half | {"batches": 1}])
    with pytest.raises(ConfigError, match="among 3 hosts"):
        open_batches(host=(0, 3), train=text)


def test_the_fingerprint_names_what_changed(text, tmp_path):
    before = json.loads(json.dumps(open_batches(train=text).fingerprint()))

    def changed(**settings):
        after = open_batches(**{"train": text} | settings).fingerprint()
        return {key for key in before if after.get(key) != before[key]}

    moved = tmp_path / "moved.txt"
    moved.write_bytes("\r\n".join(numbered_lines(200)).encode("utf-16"))
    assert changed(train=str(moved), skip_bad_records=True) == set()
    edited = write_lines(tmp_path / "edited.txt", ["L", *numbered_lines(200)[1:]])
    assert changed(train=edited) == {"data.train"}
    assert changed(pack=False, seed=1, prefix="p") == {"data.pack", "seed", "data.prefix"}
    ul2 = open_batches(train=text, objective="ul2", noise_density=0.2).fingerprint()
    assert (ul2["data.objective"], ul2["data.noise_density"]) == ("ul2", 0.2)


def test_the_summary_reports_truncation_unknown_tokens_and_skips(subwords, tmp_path, caplog):
    lines = [json.dumps({"input": "the", "target": t}) for t in ("中", "the " * 40, "the", "")]
    path = write_lines(tmp_path / "a.jsonl", [*lines, "oops"])
    batches = open_batches(
        train=path, objective="seq2seq", tokenizer=subwords, skip_bad_records=True
    )
    state = batches.get_state()
    facts = dict(line.split(None, 1) for line in batches.summary().splitlines()[1:])
    tokens = 45 + len(subwords.encode("中"))
    assert (facts["records"], facts["tokens"]) == ("4", str(tokens))
    assert facts["unknown"] == f"{1 / tokens:.2%} of tokens"
    assert facts["truncated"] == "1 (25.00%)"
    assert facts["skipped"].startswith("1 ") and facts["empty"].startswith("1 ")
    assert facts["input"] == "'the'" and "positions filled" in facts["packing"]
    assert batches.get_state() == state
    next(batches)
    assert "cut to fit" in caplog.text


def test_the_summary_of_unpacked_rows_does_not_speak_of_packing(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [("a" * 15, "b" * 7)] * 8)
    summary = open_batches(train=path, objective="seq2seq", target_length=32, pack=False).summary()
    facts = dict(line.split(None, 1) for line in summary.splitlines()[1:])
    assert facts["unpacked"] == "50% of input and 25% of target positions filled"
    assert "packing" not in facts


def test_overlong_pairs_can_be_refused_before_training(tmp_path):
    path = write_pairs(tmp_path / "a.jsonl", [("a" * 31, "b"), ("a" * 32, "b")])
    with pytest.raises(DataError, match="a.jsonl, line 2: the input has 32 tokens"):
        open_batches(train=path, objective="seq2seq", overlong="error")


def test_no_data_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="data.train"):
        open_batches()
    with pytest.raises(DataError, match="no text"):
        open_batches(train=write_lines(tmp_path / "a.jsonl", ['{"text": ""}']))


@pytest.mark.slow
def test_workers_give_the_same_batches_and_their_death_is_reported(mixture):
    others = set(multiprocessing.active_children())
    alone, helped = open_batches(train=mixture), open_batches(train=mixture, workers=2)
    assert_same_batches(take(helped, 80), take(alone, 80))
    assert helped.get_state() == alone.get_state()
    workers = set(multiprocessing.active_children()) - others
    assert len(workers) == 2
    next(iter(workers)).kill()
    with pytest.raises(RunError, match="input worker died"):
        take(helped, 100_000)
    helped.close()
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.slow
def test_workers_end_when_their_trainer_is_killed(text):
    script = f"""
from tests.data.support import open_batches
batches = open_batches(train={text!r}, workers=1)
next(batches)
print("ready", flush=True)
input()
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, **pipes) as trainer:
        assert trainer.stdout.readline() == b"ready\n"
        trainer.kill()
        # The worker holds the same pipes, so they close only once it has gone.
        trainer.communicate(timeout=30)
    assert trainer.returncode == -signal.SIGKILL
