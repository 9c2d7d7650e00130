"""Tokenizers in every form, against the libraries that made them."""

import functools
import io
import json
import pathlib
import pickle
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tpuframe.data import load_tokenizer
from tpuframe.data.tokenizers import lost_characters, with_added_tokens
from tpuframe.errors import ConfigError
from tpuframe.pretrained.tokenizer_files import tokenizer_files

CASES = pathlib.Path(__file__).parents[1] / "pretrained/cases"
WORDS = ["river", "Stone", "small", "über", "naïve", "Привет", "мир", "中文", "語", "한글", "مرحبا"]
WORDS += ["42", "1987", "ﬁsh", "①", "🙂", "a.", "(b)", ":", '"']
SPACES = [" ", " ", " ", "  ", "\n", "\t", "\n    ", ""]
SENTINELS = [f"<extra_id_{n}>" for n in range(5)]
HOSTILE = "a<pad> b </s> <s> <bos><eos> <unk> d <extra_id_0> ▁<extra_id_1> <hl>"

PIECES = {
    "t5": {},
    "keeps-spaces": {"remove_extra_whitespaces": False, "user_defined_symbols": ["\n"]},
    "no-prefix": {"normalization_rule_name": "identity", "add_dummy_prefix": False},
    "madlad": {"unk_id": 0, "pad_id": 1, "eos_id": 2, "byte_fallback": True, "vocab_size": 330},
    "bpe": {"model_type": "bpe", "pad_id": -1, "unk_id": 0, "bos_id": 1, "eos_id": 2},
}
PIPELINES = ("lower-cased", "first-word", "byte-level", "gemma")


def texts(count, seed, extra=()):
    rng, words = random.Random(seed), [*WORDS, *extra]
    return [
        "".join(rng.choice(SPACES) + rng.choice(words) for _ in range(rng.randrange(9)))
        + rng.choice(SPACES)
        for _ in range(count)
    ]


@functools.cache
def train_pieces(name):
    model, lines = io.BytesIO(), [text.replace("🙂", "") for text in texts(200, 0)]
    options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 75}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        hard_vocab_limit=False,
        **options | PIECES[name],
    )
    return model.getvalue()


@functools.cache
def train_pipeline(name):
    """Its corpus spells the control tokens, so that the model itself can reach them."""
    controls = ["<pad>", "<eos>", "<bos>"] if name == "gemma" else ["<pad>", "<s>", "</s>"]
    special = [*controls, "<unk>", *SENTINELS, "<hl>"]
    options = {"vocab_size": 400, "special_tokens": special, "show_progress": False}
    template = {"byte-level": "<s> $A </s>", "gemma": "<bos> $A"}.get(name, "$A </s>")
    library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    trainer = trainers.BpeTrainer(**options)
    if name == "byte-level":
        library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        library.decoder = decoders.ByteLevel()
    elif name == "gemma":
        library.normalizer = normalizers.Replace(" ", "▁")
        library.decoder = decoders.Replace("▁", " ")
    else:
        library = tokenizers.Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
        scheme = "first" if name == "first-word" else "always"
        library.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        library.decoder = decoders.Metaspace(prepend_scheme=scheme)
    library.train_from_iterator(texts(200, 0, controls), trainer)
    ids = [(token, library.token_to_id(token)) for token in controls]
    library.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    library.add_tokens(["{", "<sep>"])
    return library


@pytest.fixture(params=[*PIECES, *PIPELINES, "bytes"])
def tokenizer(request, tmp_path):
    return load_tokenizer(write(request.param, tmp_path / "source"))


def write(name, folder):
    folder.mkdir(exist_ok=True)
    if name in PIECES:
        (folder / "spiece.model").write_bytes(train_pieces(name))
    elif name in PIPELINES:
        saved = tokenizers.Tokenizer.from_str(train_pipeline(name).to_str())
        saved.enable_truncation(3)  # As a file has it that was saved after training.
        saved.enable_padding(length=40)
        saved.save(str(folder / "tokenizer.json"))
    return name if name == "bytes" else folder


def export(tokenizer, folder):
    for name, content in tokenizer_files(tokenizer).items():
        (folder / name).write_bytes(content)
    return folder


def framed(tokenizer, text):
    return [*tokenizer.input_start, *tokenizer.encode(text, sentinels=True), *tokenizer.input_end]


def library_in(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", PIPELINES)
def test_ids_and_text_are_those_of_the_tokenizers_library(name, tmp_path):
    ours, library = load_tokenizer(write(name, tmp_path)), train_pipeline(name)
    samples = texts(200, 1, [*SENTINELS, "<hl>", "{", "<sep>", "Ω"])
    assert [framed(ours, text) for text in samples] == [library.encode(t).ids for t in samples]
    for ids in ours.encode_many(samples, sentinels=True, threads=2):
        assert ours.decode(ids) == library.decode(ids.tolist(), skip_special_tokens=False)
    start = {"byte-level": (0, (1,)), "gemma": (2, ())}.get(
        name, (library.token_to_id("<pad>"), ())
    )
    assert (ours.start_id, ours.target_start) == start


@pytest.mark.parametrize("name", PIECES)
def test_ids_are_those_of_sentencepiece_before_and_after_an_export(name, tmp_path, caplog):
    ours = load_tokenizer(write(name, tmp_path / "source"))
    library = sentencepiece.SentencePieceProcessor(model_proto=train_pieces(name))
    assert ours.eos_id == library.eos_id()
    for text in texts(200, 1):
        assert ours.encode(text).tolist() == library.encode(text)
    exported = library_in(export(ours, tmp_path))
    for text in texts(200, 2, SENTINELS):
        assert exported.encode(text).ids == framed(ours, text)
    assert load_tokenizer(tmp_path).fingerprint == ours.fingerprint
    assert not caplog.text


def test_text_reaches_no_control_id(tokenizer):
    controls = tokenizer.controls.ids - {tokenizer.unk_id}
    sentinels = {tokenizer.sentinel_id(0), tokenizer.sentinel_id(1)}
    markers = sentinels | {tokenizer.token_id("<hl>")} - {None}
    assert not (controls | markers) & set(tokenizer.encode(HOSTILE))
    assert (controls | markers) & set(tokenizer.encode(HOSTILE, sentinels=True)) == markers


@pytest.mark.parametrize("added", [[], ["{", "<new>", "\n"]])
def test_saving_pickling_and_exporting_keep_the_ids(tokenizer, added, tmp_path):
    tokenizer = with_added_tokens(tokenizer, added).starting_at(2)
    tokenizer.save(tmp_path / "saved")
    copies = load_tokenizer(tmp_path / "saved"), pickle.loads(pickle.dumps(tokenizer))
    assert {(t.fingerprint, t.controls) for t in copies} == {
        (tokenizer.fingerprint, tokenizer.controls)
    }
    samples = texts(40, 3, [*SENTINELS, *added])
    for other in (*copies, load_tokenizer(export(tokenizer, tmp_path))):
        assert [framed(other, t) for t in samples] == [framed(tokenizer, t) for t in samples]


def test_added_tokens_take_the_next_ids_and_leave_other_text_alone(tokenizer, tmp_path):
    grown = with_added_tokens(tokenizer, ["<new>", "r", "⟦", "<new>"])
    size = tokenizer.vocab_size
    assert (grown.token_id("<new>"), grown.token_id("⟦")) == (size, size + 1)
    assert (grown.vocab_size, with_added_tokens(grown, ["⟦"])) == (size + 2, grown)
    assert grown.encode("river<new>⟦").tolist()[-2:] == [size, size + 1]
    for text in texts(40, 4, SENTINELS):
        assert framed(grown, text) == framed(tokenizer, text)
    if grown.kind != "bytes":
        text = "⟦river <new> small⟦"
        assert library_in(export(grown, tmp_path)).encode(text).ids == framed(grown, text)
    with pytest.raises(ConfigError, match="data.added_tokens.*control token"):
        with_added_tokens(tokenizer, [tokenizer.eos_token])


def test_added_tokens_give_json_and_code_back_exactly(tmp_path):
    plain = load_tokenizer(write("t5", tmp_path))
    samples = ['{"river": {"small": 42}} { }', "river:\n    small<42\n        river\nsmall"]
    assert lost_characters(plain, samples) == {"{": 3, "}": 3, "\n": 3, "<": 1, " ": 9}
    grown = with_added_tokens(plain, ["{", "}", "<", "\n", "    "])
    assert [grown.decode(grown.encode(text)) for text in samples] == samples
    assert not lost_characters(grown, samples)


def test_sentinels_can_be_added_to_a_vocabulary_that_has_none():
    plain = load_tokenizer(CASES / "no-sentinels/model")
    assert (plain.num_sentinels, plain.vocab_size) == (0, 50)
    assert plain.encode("<extra_id_>", sentinels=True).max() < 50
    grown = with_added_tokens(plain, SENTINELS)
    assert [grown.sentinel_id(n) for n in range(grown.num_sentinels)] == [50, 51, 52, 53, 54]
    assert grown.encode(SENTINELS[0]).max() < 50


@pytest.mark.parametrize(
    ("path", "text", "ids"),
    [
        ("sentinels-first/model", "forest 42", "103 126 107 105 104 135 103 127 128"),
        ("keeps-whitespace/spiece.model", "if river:\n    small stone", "5 8 7 23 6 3 5 5 5 52 22"),
        ("own-sentinels/spiece.model", "river <extra_id_0> stone", "106 102 119"),
        ("own-sentinels/mt5_style.model", "river<extra_id_0> stone", "361 102 374"),
    ],
)
def test_reported_cases_have_the_ids_of_transformers(path, text, ids, tmp_path):
    ours, ids = load_tokenizer(CASES / path), list(map(int, ids.split()))
    for tokenizer in (ours, load_tokenizer(export(ours, tmp_path))):
        assert tokenizer.encode(text, sentinels=True).tolist() == ids
        assert tokenizer.decode(ids) == text.replace("r<", "r <")
    assert library_in(tmp_path).encode(text).ids == [*ids, 1]


def test_decoding_keeps_an_indent_at_the_start():
    tokenizer = load_tokenizer(CASES / "keeps-whitespace/spiece.model")
    assert tokenizer.decode(tokenizer.encode("    small stone\n")) == "    small stone\n"


def test_the_settings_beside_a_sentencepiece_model_count(tmp_path):
    size = load_tokenizer(write("t5", tmp_path)).vocab_size - 100
    for extra_ids in (0, 256):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": extra_ids}))
        found = load_tokenizer(tmp_path)
        assert (found.num_sentinels, found.vocab_size) == (extra_ids, size + extra_ids)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<sep>": size + 256}))
    found = load_tokenizer(tmp_path)
    ids = found.encode("<sep><extra_id_0>", sentinels=True)
    assert ids.tolist() == [size + 256, size + 255]


def test_a_tokenizer_json_wins_only_where_it_adds_to_its_model_file(tmp_path):
    plain = load_tokenizer(write("t5", tmp_path))
    library = library_in(export(plain, tmp_path))
    library.pre_tokenizer = pre_tokenizers.Metaspace()  # As Flan's, which has a stray id here.
    text = "river <extra_id_0> small"
    assert len(library.encode(text).ids) == len(framed(plain, text)) + 1
    library.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).kind == "sentencepiece"
    assert framed(load_tokenizer(tmp_path / "tokenizer.json"), text) == framed(plain, text)
    library.add_tokens(["<sep>"])
    library.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("<sep>").tolist() == [plain.vocab_size]


def test_vocab_and_merges_files_as_codet5_has_them(tmp_path):
    library = train_pipeline("byte-level")
    library.model.save(str(tmp_path))
    settings = {"tokenizer_class": "RobertaTokenizer", "additional_special_tokens": SENTINELS}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = load_tokenizer(tmp_path)
    for text in texts(50, 5, SENTINELS):
        assert framed(ours, text) == library.encode(text).ids
