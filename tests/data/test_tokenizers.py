import base64
import json

import numpy as np
import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.data.support import BYTES, numbered_lines, write_lines, write_pairs
from tpuframe import cli
from tpuframe.data import load_tokenizer
from tpuframe.data.tokenizers import SentencePieceTokenizer
from tpuframe.errors import DataError

HOSTILE = "a <pad> b </s> c <unk> d <extra_id_0> e <extra_id_99>"


@pytest.fixture(params=["bytes", "subwords"])
def tokenizer(request):
    return BYTES if request.param == "bytes" else request.getfixturevalue("subwords")


def test_bytes_have_the_ids_of_transformers_byt5_tokenizer():
    ids = BYTES.encode("héllo <extra_id_0> x <extra_id_124>y", sentinels=True)
    assert ids.tolist() == [107, 198, 172, 111, 111, 114, 35, 259, 35, 123, 35, 383, 124]
    assert (ids.dtype, BYTES.vocab_size) == (np.int32, 384)


@pytest.mark.hub
def test_t5_has_its_published_ids():
    t5 = load_tokenizer("google-t5/t5-small")
    ids = t5.encode("The <extra_id_0> walks in <extra_id_1> park.", sentinels=True)
    assert ids.tolist() == [37, 32099, 10681, 16, 32098, 2447, 5]
    assert (t5.vocab_size, t5.sentinel_id(0), t5.sentinel_id(99)) == (32100, 32099, 32000)
    generated = [32099, 2447, 704, 32098, 8, 32097, 2447, 5, 1, 32127]
    assert t5.decode(generated, sentinels=False) == "park offers the park."


def test_plain_text_cannot_inject_control_ids(tokenizer):
    reserved = {0, 1, *map(tokenizer.sentinel_id, range(tokenizer.num_sentinels))}
    assert not reserved & set(tokenizer.encode(HOSTILE).tolist())
    allowed = {tokenizer.sentinel_id(0), tokenizer.sentinel_id(99)}
    assert reserved & set(tokenizer.encode(HOSTILE, sentinels=True).tolist()) == allowed


def test_decoding_drops_padding_eos_and_spare_rows(tokenizer):
    text = "the <extra_id_1> object"
    ids = [0, *tokenizer.encode(text, sentinels=True), tokenizer.vocab_size + 27, 1, 0]
    assert tokenizer.decode(ids) == text
    assert tokenizer.decode(ids, sentinels=False).split() == ["the", "object"]
    assert tokenizer.decode([]) == ""


@pytest.mark.parametrize("sentinels", [False, True])
def test_many_at_once_equals_one_at_a_time(tokenizer, sentinels):
    texts = ["", HOSTILE, "the object", ""]
    many = tokenizer.encode_many(texts, sentinels=sentinels, threads=2)
    each = [tokenizer.encode(text, sentinels=sentinels).tolist() for text in texts]
    assert [ids.tolist() for ids in many] == each


def test_a_run_directory_gives_its_tokenizer_back(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer")
    loaded = load_tokenizer(tmp_path)
    assert loaded.fingerprint == tokenizer.fingerprint
    np.testing.assert_array_equal(loaded.encode(HOSTILE), tokenizer.encode(HOSTILE))


def test_a_vocabulary_that_holds_its_sentinels_gets_no_more(subwords):
    model = ModelProto.FromString(subwords.model_bytes)
    for number in reversed(range(100)):
        model.pieces.add(piece=f"▁<extra_id_{number}>", score=0)
    mt5 = SentencePieceTokenizer(model.SerializeToString())
    assert (mt5.vocab_size, mt5.sentinel_id(0), mt5.added_sentinels) == (400, 399, 0)
    assert mt5.encode(HOSTILE).max() < 300


def test_hugging_face_folders_without_a_model_file(subwords, tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert load_tokenizer(tmp_path).kind == "bytes"

    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer"}')
    model = ModelProto.FromString(subwords.model_bytes)
    vocab = [[piece.piece, piece.score] for piece in model.pieces]
    vocab += [[f"<extra_id_{number}>", 0] for number in reversed(range(100))]
    character_map = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    description = {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": character_map},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                {"type": "WhitespaceSplit"},
                {"type": "Metaspace", "replacement": "▁"},
            ],
        },
        "model": {"type": "Unigram", "unk_id": 2, "vocab": vocab},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    converted = load_tokenizer(tmp_path)
    text = " The ﬁrst  ① object,\nand 中"
    np.testing.assert_array_equal(converted.encode(text), subwords.encode(text))
    # A corpus that was prepared with the one must open with the other.
    assert (converted.fingerprint, converted.vocab_size) == (subwords.fingerprint, 400)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("spiece.model", "not a model", "not a SentencePiece model"),
        ("tokenizer.json", '{"model": {"type": "BPE"}}', "corrupt"),
        ("tokenizer.json", "{", "corrupt"),
        ("tpuframe_tokenizer.json", '{"format_version": 3}', "newer tpuframe"),
        ("notes.txt", "", "neither spiece.model nor tokenizer.json"),
    ],
)
def test_a_bad_tokenizer_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=f"{tmp_path}.*{message}"):
        load_tokenizer(tmp_path)


def test_a_model_with_no_padding_piece_pads_with_its_unknown_one(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(numbered_lines(50)),
        model_prefix=str(tmp_path / "default"),
        vocab_size=24,
        minloglevel=2,
    )
    assert load_tokenizer(tmp_path / "default.model").controls == (0, 2, 0, (), (2,))


def test_the_command_learns_from_long_lines_and_from_pairs(tmp_path, capsys):
    # Over SentencePiece's own limit of 4,192 bytes, beyond which it ignores a line.
    text = write_lines(tmp_path / "a.txt", [" ".join(numbered_lines(400)) + " {braces}"])
    pairs = write_pairs(tmp_path / "b.jsonl", [("Größe", "Qual")])
    out = tmp_path / "new" / "spiece.model"
    assert cli.main(["tokenizer", text, pairs, "--vocab-size", "50", "--out", str(out)]) == 0
    plain = sentencepiece.SentencePieceProcessor(model_file=str(out))
    assert (len(plain), plain.pad_id(), plain.eos_id(), plain.unk_id()) == (50, 0, 1, 2)
    trained = load_tokenizer(out)
    assert trained.decode(trained.encode("{word} Größe Qual")) == "{word} Größe Qual"

    assert cli.main(["tokenizer", text, "--vocab-size", "9000", "--out", f"{out}2"]) == 2
    assert "Lower --vocab-size" in capsys.readouterr().err


def test_the_command_takes_data_settings(tmp_path, capsys):
    lines = (json.dumps({"body": line}) for line in numbered_lines(50))
    words = ["tokenizer", write_lines(tmp_path / "a.jsonl", lines), "--vocab-size", "24"]
    words += ["--out", str(tmp_path / "out.model")]
    assert cli.main(words) == 2
    assert "data.text_field" in capsys.readouterr().err
    assert cli.main([*words, "data.text_field=body"]) == 0


@pytest.mark.parametrize("out", ["c.txt", "other.txt"])
def test_the_command_overwrites_nothing(tmp_path, capsys, out):
    for name in ("c.txt", "other.txt"):
        write_lines(tmp_path / name, numbered_lines(50))
    before = (tmp_path / out).read_bytes()
    words = [str(tmp_path / "c.txt"), "--vocab-size", "24", "--out", str(tmp_path / out)]
    assert cli.main(["tokenizer", *words]) == 2
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / out).read_bytes() == before


def test_the_command_can_be_run_again_but_replaces_no_other_vocabulary(tmp_path):
    text, out = write_lines(tmp_path / "c.txt", numbered_lines(50)), tmp_path / "v.model"
    words = ["tokenizer", text, "--out", str(out), "--vocab-size"]
    assert (cli.main([*words, "24"]), cli.main([*words, "24"])) == (0, 0)
    before = out.read_bytes()
    assert cli.main([*words, "23"]) == 2
    assert out.read_bytes() == before
