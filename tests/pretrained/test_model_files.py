"""What a model's files say, leave open, or carry for transformers."""

import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import tokenizers
from flax import serialization

from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tests.pretrained.support import CASES, QUICK, evaluate, read_json, tpuframe
from tests.pretrained.test_t5x import t5x_weights, write
from tpuframe.data import load_tokenizer
from tpuframe.data.corpus.prepared import open_prepared
from tpuframe.data.framing import Framing
from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers import with_added_tokens
from tpuframe.errors import ConfigError, DataError, UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.loading import open_pretrained
from tpuframe.pretrained.tensors import find_tensors
from tpuframe.pretrained.tokenizer_files import tokenizer_files
from tpuframe.run import load_config
from tpuframe.tasks.resolution import Reading, resolve

STOPS = CASES / "t5gemma-stop-token"
TINY_GEMMA = (
    *("model.preset=t5gemma-s-s", "model.d_model=16", "model.d_ff=16", "model.d_kv=8"),
    *("model.num_heads=2", "model.num_encoder_layers=1", "model.num_decoder_layers=1"),
    *("model.vocab_size=384", "data.tokenizer=bytes", "data.input_length=8"),
    *("data.target_length=8", f"data.train={STOPS}/it.jsonl", *QUICK),
)


def resolved(tmp_path, *overrides):
    config = load_config("finetune", [f"run_dir={tmp_path}/run", *overrides])
    return resolve(config, Reading.EVERYTHING)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A bare SentencePiece file of 20 pieces."""
    prefix = tmp_path_factory.mktemp("pieces") / "spiece"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the river runs under a stone bridge"] * 9),
        model_prefix=prefix,
        vocab_size=20,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


def test_a_stop_token_is_no_part_of_the_output():
    assert (
        evaluate(STOPS / "model", STOPS / "it.jsonl", "--metrics=exact_match")["exact_match"] == 100
    )
    out, _ = tpuframe("generate", STOPS / "model", "--input", STOPS / "it.jsonl", *QUICK)
    assert out == "no\nyes\n"


def test_a_blank_line_gets_a_result_from_a_model_that_adds_no_token_to_it(tmp_path):
    case = CASES / "t5gemma-blank-line"
    words = "--input", case / "blank.txt", "--json", "--max-new-tokens=4"
    assert len(tpuframe("generate", case / "model", *words, *QUICK)[0].splitlines()) == 3
    out = tmp_path / "vectors.jsonl"
    tpuframe("embed", case / "model", case / "blank.txt", "--out", out, *QUICK)
    vectors = [json.loads(line)["embedding"] for line in out.read_text().splitlines()]
    assert len(vectors) == 3 and all(isinstance(x, float) for row in vectors for x in row)
    framing = Framing(load_tokenizer(case / "model"), "", (8, 8))  # As training frames its inputs.
    framed = framing.frame("input", Ragged.from_lengths(np.array([7, 8]), [0, 2, 0]))
    assert [ids.tolist() for ids in framed] == [[1], [7, 8], [1]]


def test_weights_are_taken_in_transformers_order(tmp_path):
    tensors = make_tensors()
    old = {"old": {"embedding": tensors["shared.weight"]}}
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(old))
    shutil.copy(
        pathlib.Path(__file__).with_name("peer_files") / "zip.bin", tmp_path / "pytorch_model.bin"
    )
    files = ModelFiles(str(tmp_path))
    assert "stepped" in find_tensors(files)
    write_checkpoint(tmp_path, tensors)
    assert find_tensors(files).keys() == tensors.keys()
    safetensors.numpy.save_file({"named": tensors["shared.weight"]}, tmp_path / "ema.safetensors")
    write_checkpoint(tmp_path, None, transformers_weights="ema.safetensors")
    assert find_tensors(files).keys() == {"named"}


@pytest.mark.parametrize("option", [{"pruned_heads": {"0": [1]}}, {"tie_encoder_decoder": True}])
def test_an_option_of_config_json_that_we_lack_is_refused_by_name(tmp_path, option):
    with pytest.raises(UserError, match=f"config.json has {next(iter(option))}="):
        open_pretrained(str(write_checkpoint(tmp_path, None, **option)))


def test_a_key_overrides_what_was_guessed_of_a_t5x_checkpoint(tmp_path, caplog):
    write(tmp_path / "checkpoint_7", "inline", t5x_weights())
    source = f"model.pretrained={tmp_path}/checkpoint_7", "data.tokenizer=bytes"
    caplog.set_level("INFO", "tpuframe")
    assert (
        resolved(tmp_path, *source, "model.feed_forward=gated-silu").model.feed_forward
        == "gated-silu"
    )
    assert "guessed: model.relative_max_distance=128" in caplog.text
    assert "gated-gelu" not in caplog.text
    for misfit in ("model.feed_forward=relu", "model.d_ff=8"):
        with pytest.raises(ConfigError, match="remove it"):
            resolved(tmp_path, *source, misfit)


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["model.preset=umt5-small"], 300),
        (["model.preset=umt5-small", "model.vocab_size=128"], 100),
        (["model.preset=umt5-small", "data.sentinels=0"], 0),
        (["model.preset=mt5-small"], 100),
        (["model.preset=tiny", "data.sentinels=256"], 256),
    ],
)
def test_a_bare_vocabulary_gets_its_familys_sentinels(tmp_path, pieces, words, count):
    tokenizer = resolved(tmp_path, f"data.tokenizer={pieces}", *words).open_tokenizer()
    assert (tokenizer.num_sentinels, tokenizer.vocab_size) == (count, 20 + count)
    tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint


def test_the_count_of_sentinels_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(ConfigError, match="data.sentinels: is 300, but this tokenizer has 125"):
        resolved(tmp_path, "model.preset=tiny", "data.sentinels=300")


def test_a_prepared_corpus_minds_the_count_of_sentinels_only_if_it_may_hold_some(tmp_path, pieces):
    words = "model.preset=umt5-small", f"data.tokenizer={pieces}", f"data.train={STOPS}/it.jsonl"
    documents = "data.objective=span_corruption", "data.text_field=input"
    for name, more in (("text", documents), ("pairs", ())):
        tpuframe("prepare", "finetune", tmp_path / name, *words, *more, "data.sentinels=100")
    config = resolved(tmp_path, *words, *documents)
    tokenizer = config.open_tokenizer()
    assert open_prepared(f"{tmp_path}/text", tokenizer, config.objective.fields)
    with pytest.raises(DataError, match="Set data.sentinels=100"):
        open_prepared(f"{tmp_path}/pairs", tokenizer, resolved(tmp_path, *words).objective.fields)


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_chat_template_and_processor_files_are_carried_and_the_log_says_so(tmp_path, is_inline):
    source = shutil.copytree(STOPS / "model", tmp_path / "model")
    files = {"chat_template.jinja": "{{ messages }}", "preprocessor_config.json": "{}"}
    files["processor_config.json"] = '{"image_seq_length": 256}'
    for name, content in files.items():
        (source / name).write_text(content)
    if is_inline:
        (source / "chat_template.jinja").unlink()
        settings = read_json(source / "tokenizer_config.json") | {"chat_template": "{{ messages }}"}
        (source / "tokenizer_config.json").write_text(json.dumps(settings))
    _, log = tpuframe("export", source, tmp_path / "out")
    assert log.count("has a chat template, which tpuframe does not apply") == 1
    with_added_tokens(load_tokenizer(source), ["<new>"]).save(tmp_path / "of_a_run")
    of_a_run = tokenizer_files(load_tokenizer(tmp_path / "of_a_run"))
    for name, content in files.items():
        assert (tmp_path / "out" / name).read_text() == of_a_run[name].decode() == content


def test_byte_tokens_are_exported_as_a_tokenizer_json_too():
    ours = with_added_tokens(load_tokenizer("bytes"), ["<sep>"])
    theirs = tokenizers.Tokenizer.from_str(tokenizer_files(ours)["tokenizer.json"].decode())
    for text in ("", " Größe\t🙂\n", "a <extra_id_12> b<sep> <0x41>"):
        ids = theirs.encode(text).ids
        assert ids == [*ours.encode(text, sentinels=True), ours.eos_id]
        assert theirs.decode(ids[:-1], skip_special_tokens=False) == text


def test_a_new_t5gemma_does_not_start_with_padding(tmp_path):
    config = resolved(tmp_path, *TINY_GEMMA)
    assert config.model.decoder_start_token_id == config.open_tokenizer().start_id == 1


@pytest.mark.slow
def test_an_old_t5gemma_that_starts_with_padding_resumes_and_its_export_warns(
    tmp_path, monkeypatch
):
    train = "train", "finetune", f"run_dir={tmp_path}/run", *TINY_GEMMA
    with monkeypatch.context() as released:
        released.setattr("tpuframe.models.t5gemma.T5GemmaConfig.may_start_with_padding", True)
        tpuframe(*train, "train.steps=1")
    assert resolved(tmp_path, *TINY_GEMMA).model.decoder_start_token_id == 0
    assert "starts with the pad id" in tpuframe("export", tmp_path / "run", tmp_path / "out")[1]


def test_a_vocabulary_is_read_without_sentencepieces_generated_module(pieces):
    """That module imports only with a newer protobuf than our bounds ask for."""
    code = (
        "import sys; sys.modules['sentencepiece.sentencepiece_model_pb2'] = None\n"
        "from tpuframe.data.tokenizers import load_tokenizer\n"
        "print(load_tokenizer(sys.argv[1]).encode('the river').tolist())"
    )
    found = subprocess.check_output([sys.executable, "-c", code, pieces], text=True)
    assert json.loads(found) == sentencepiece.SentencePieceProcessor(str(pieces)).encode(
        "the river"
    )
