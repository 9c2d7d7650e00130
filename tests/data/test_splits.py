"""Which files of a folder make which split, and what is done to keep held-out data held out."""

import collections
import json
import logging
import random
import re

import pytest

from tests.data.support import (
    BYTES,
    ask_peers,
    needs_peers,
    open_batches,
    pairs_in,
    take,
    write_lines,
    write_pairs,
)
from tpuframe.data import DataConfig, EvalBatches, overlap, read_records
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.tokenizers.training import read_texts
from tpuframe.errors import DataError

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: cleaned.jsonl}
  - {split: test, path: gold.jsonl}
---
# A data set
"""


def write_folder(folder, names, card=None):
    """Each file holds one record, whose text is the file's name."""
    for name in names.split() if isinstance(names, str) else names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = f"text\n{name}" if name.endswith(".csv") else json.dumps({"text": name})
        (folder / name).write_text(content + "\n")
    if card:
        (folder / "README.md").write_text(card)
    return str(folder)


def card_of(*configs):
    return f"---\nlicense: mit\nconfigs: {json.dumps(configs)}\n---\n"


def taken(folder, split, **settings):
    records = read_records(folder, ["text"], DataConfig(**settings), split=split)
    return " ".join(sorted(record["text"] for record in records))


@pytest.mark.parametrize(
    "card",
    [
        *(CARD.replace("\n", newline).encode() for newline in ("\n", "\r\n", "\r")),
        *(f"{CARD}Café".encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        CARD.replace("configs", '"configs"').encode(),
    ],
    ids=["lf", "crlf", "cr", "marked", "utf-16", "cp1252", "quoted"],
)
def test_the_card_decides(tmp_path, card):
    folder = write_folder(tmp_path, "cleaned.jsonl gold.jsonl train.jsonl")
    (tmp_path / "README.md").write_bytes(card)
    assert (taken(folder, "train"), taken(folder, "eval")) == ("cleaned.jsonl", "gold.jsonl")
    assert list(read_texts([folder], DataConfig())) == ["cleaned.jsonl"]


SHARD = "-00000-of-00001.jsonl"
TWEETS = "tweet_eval-train.jsonl tweet_eval-validation.jsonl tweet_eval-test.jsonl"


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (f"train{SHARD} holdout{SHARD}", "train", f"train{SHARD}"),
        (f"train{SHARD} holdout{SHARD}", "holdout", f"holdout{SHARD}"),
        (f"train{SHARD} train_holdout{SHARD}", "train", f"train{SHARD}"),
        (f"data/train{SHARD} data/gold{SHARD} stats.jsonl", "train", f"data/train{SHARD}"),
        (f"en{SHARD} de{SHARD}", "train", f"de{SHARD} en{SHARD}"),
        (TWEETS, "train", "tweet_eval-train.jsonl"),
        (TWEETS, "eval", "tweet_eval-validation.jsonl"),
        ("tweet_eval-1.jsonl tweet_eval-2.jsonl", "train", "tweet_eval-1.jsonl tweet_eval-2.jsonl"),
        ("train.jsonl dev.jsonl eval.jsonl", "eval", "dev.jsonl"),
        ("train.jsonl dev.jsonl eval.jsonl", "test", "eval.jsonl"),
        ("train.jsonl holdout.jsonl", "train", "train.jsonl"),
        ("Train.csv Test.csv config.json", "train", "Train.csv"),
        ("train/a.csv test/a.csv train_stats.csv", "train", "train/a.csv"),
        ("train/en/a.csv train/de/a.csv test/a.csv", "train", "train/de/a.csv train/en/a.csv"),
        ("default/train.csv other/train.csv", "train", "default/train.csv"),
        ("a.jsonl config.json", "train", "a.jsonl"),
        (f"data/train{SHARD}", "eval", f"data/train{SHARD}"),
    ],
)
def test_names_decide_without_a_card(tmp_path, names, split, expected):
    assert taken(write_folder(tmp_path, names), split) == expected


def test_the_log_names_the_split_that_is_taken(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tpuframe")
    taken(write_folder(tmp_path, "train.jsonl dev.jsonl eval.jsonl"), "eval")
    assert "taking the validation split, dev.jsonl; not eval.jsonl, train.jsonl" in caplog.text


def test_a_corpus_may_have_a_document_about_a_test(tmp_path, caplog):
    names = [*(f"{n}.csv" for n in range(20)), "the-turing-test.csv"]
    assert len(taken(write_folder(tmp_path, names), "train").split()) == 21
    assert "its train data includes the-turing-test.csv" in caplog.text


@pytest.mark.parametrize(
    ("names", "card", "split", "message"),
    [
        ("sst_test.csv imdb_test.csv", None, "train", "no train split; it holds test"),
        ("sst_train.csv", None, "test", "no test split; it holds train"),
        ("data.csv test.csv", None, "train", "no train split; it holds test"),
        (f"test{SHARD}", None, "train", "no train split; it holds test"),
        (f"data/train_sft{SHARD} data/test_sft{SHARD}", None, "train", "test_sft, train_sft"),
        (f"train{SHARD} holdout{SHARD}", None, "eval", "no validation split.*holdout"),
        ("a.csv b.csv c.csv test_1.csv train_2.csv", None, "train", "not clear.*a.csv"),
        ("train.csv train_test.csv test.csv", None, "train", "train_test.csv would be in both"),
        ("cleaned.jsonl", CARD, "eval", "puts gold.jsonl in the test split"),
        ("cleaned.jsonl gold.jsonl", CARD.replace("cleaned.jsonl", "'*'"), "train", "in both"),
        ("a.csv", "---\nconfigs:\n- [a\n---\n", "train", "README.md .* cannot be understood"),
        ("a.csv", card_of({"data_files": "a.csv"}), "train", "it lacks 'config_name'"),
    ],
)
def test_what_the_files_leave_open_is_asked(tmp_path, names, card, split, message):
    with pytest.raises(DataError, match=message):
        taken(write_folder(tmp_path, names, card), split)


def test_the_folder_that_is_trained_on_needs_another_split_to_be_evaluated_on(tmp_path):
    folder = write_folder(tmp_path, f"data/train{SHARD}")
    with pytest.raises(DataError, match="no validation split; it holds train.*data.holdout"):
        taken(folder, "eval", train=f"{folder}/")


@pytest.mark.parametrize("has_card", [False, True])
def test_subsets_are_never_merged(tmp_path, has_card):
    versions = ["1.0.0", "2.0.0", "3.0.0"]
    names = [f"{version}/{split}{SHARD}" for version in versions for split in ("train", "test")]
    configs = [{"config_name": version, "data_dir": version} for version in versions]
    folder = write_folder(tmp_path, names, has_card and card_of(*configs))
    with pytest.raises(DataError, match="several subsets: 1.0.0, 2.0.0, 3.0.0.*data.subset="):
        taken(folder, "train")
    with pytest.raises(DataError, match="no subset '4'; it holds 1.0.0"):
        taken(folder, "train", subset="4")
    assert taken(folder, "eval", subset="2.0.0") == f"2.0.0/test{SHARD}"
    entry = {"path": folder, "subset": "3.0.0", "objective": "prefix_lm"}
    (pair,) = set(map("".join, pairs_in(take(open_batches(train=[entry], input_length=128), 1))))
    assert pair == f"3.0.0/train{SHARD}"
    configs[1]["default"] = True
    assert taken(write_folder(tmp_path, "", card_of(*configs)), "train") == f"2.0.0/train{SHARD}"


def test_a_download_of_one_subset_needs_no_name(tmp_path):
    card = card_of(*({"config_name": x, "data_files": f"{x}/*"} for x in ("en", "de")))
    assert taken(write_folder(tmp_path, "de/a.csv", card), "train") == "de/a.csv"


WORDS = {
    "train": ["train", "training"],
    "validation": ["validation", "valid", "val", "dev"],
    "test": ["test", "testing", "eval", "evaluation"],
}
NAME_FORMS = ["{}", "{}_0", "my_{}_file", "{}-file", "corpus.{}", "{}2", "data/{}", "sst {}"]
FOLDER_FORMS = ["{}/a", "data/{}/part-0", "my_{}_dir/x", "{}/en/b", "{}-data/test_c"]


def random_layout(rng, folder):
    """Writes a folder in a form that `datasets` documents, or gives a recipe for it to write."""
    splits = [split for split in WORDS if rng.random() < (0.95 if split == "train" else 0.6)]
    splits = splits or ["train"]
    own_splits = splits + rng.sample(["holdout", "extra", "test_hard"], rng.randrange(2))
    subsets = rng.choice([["default"], ["en"], ["en", "de"], ["default", "1.0.0"]])
    kind = rng.choice(["names", "names", "folders", "shards", "card", "card", "writer"])
    extension, subset, recipe = rng.choice([".jsonl", ".csv"]), None, None
    names, configs = [], []
    if kind in ("names", "folders"):
        forms = NAME_FORMS if kind == "names" else FOLDER_FORMS
        for split in splits:
            own = rng.sample(forms, rng.randint(1, 2))
            names += [form.format(rng.choice(WORDS[split])) for form in own]
        names += rng.sample(["notes", "contest", "other/z"], rng.randrange(2))
    elif kind == "shards":
        names = [f"data/{x}-0000{n}-of-00002" for x in own_splits for n in range(2)]
        names += rng.sample(["train", "data/test"], rng.randrange(2))
    elif kind == "card":
        default = "default" if "default" in subsets else rng.choice([None, None, *subsets])
        for name in subsets:
            stems = rng.sample(["cleaned", "gold", "test", "train", "b"], len(own_splits))
            stems = dict(zip(own_splits, stems, strict=True))
            config, form = {"config_name": name}, rng.randrange(4)
            if form == 0:
                names += [f"{name}/{split}" for split in splits]
                config["data_dir"] = name
            elif form == 1:
                names += [f"{name}_{n}" for n in range(2)]
                config["data_files"] = rng.choice([f"{name}_*", [f"{name}_1{extension}"]])
            else:
                names += [f"{name}/{stem}{n}" for stem in stems.values() for n in range(2)]
                # `datasets` looks for the first config's files without its `data_dir`.
                has_data_dir = form == 2 and bool(configs)
                start = "" if has_data_dir else f"{name}/"
                paths = rng.choice([lambda x: f"{x}*", lambda x: [f"{x}0{extension}", f"{x}[1].*"]])
                config["data_files"] = [
                    {"split": x, "path": paths(start + stems[x])} for x in stems
                ]
                config |= {"data_dir": name} if has_data_dir else {}
            configs.append(config | ({"default": True} if name == default else {}))
        subset = rng.choice([None, *subsets])
    else:
        texts = {x: {y: [f"{x}-{y}-{n}" for n in range(2)] for y in own_splits} for x in subsets}
        recipe = {"writer": rng.choice(["save_to_disk", "push_to_hub"]), "subsets": texts}
        subset = rng.choice([None, *subsets]) if recipe["writer"] == "push_to_hub" else None
    folder.mkdir()
    write_folder(folder, [name + extension for name in names], configs and card_of(*configs))
    return {"folder": str(folder), "subset": subset, "recipe": recipe}


@needs_peers
@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(50), marks=pytest.mark.slow),
        pytest.param(range(50, 400), marks=pytest.mark.exhaustive),
    ],
    ids=["few", "many"],
)
def test_our_splits_are_those_of_datasets_or_we_refuse(tmp_path, seeds):
    cases = [random_layout(random.Random(seed), tmp_path / f"set{seed}") for seed in seeds]
    outcomes, reasons = collections.Counter(), []
    for case, theirs in zip(cases, ask_peers("load_splits", cases, tmp_path), strict=True):
        asked = dict.fromkeys(WORDS) | ({} if isinstance(theirs, str) else theirs)
        # `eval` is the validation split, or else the test split.
        asked["eval"] = asked["validation"] or asked["test"]
        for split, texts in asked.items():
            try:
                ours = taken(case["folder"], split, subset=case["subset"], train=case["folder"])
            except DataError as error:
                outcomes["refused" if texts else "absent"] += 1
                reasons += [str(error)] if texts else []
            else:
                assert ours == " ".join(texts or ()), (case, split, theirs)
                outcomes["equal"] += 1
    print(outcomes)
    assert [x for x in reasons if not re.search("several subsets|in both|not clear", x)] == []
    assert outcomes["refused"] < 0.15 * outcomes["equal"]


@pytest.mark.parametrize("large", [False, True])
def test_equal_inputs_of_a_mixture_stay_on_one_side_of_the_holdout(tmp_path, monkeypatch, large):
    sizes = {"a": 60, "b": 25, "c": 12}
    train = [
        {"path": write_pairs(tmp_path / f"{name}.jsonl", [(f"in{n}", name) for n in range(size)])}
        for name, size in sizes.items()
    ]
    if large:  # Only the first source is too large to be read ahead.
        monkeypatch.setattr("tpuframe.data.corpus.opening.SMALL_BYTES", 1500)
    settings = {"train": train, "objective": "seq2seq", "holdout": 0.3, "input_length": 8}
    held_out = EvalBatches(DataConfig(**settings), BYTES, batch_size=1)
    batches = open_batches(1, pack=False, **settings)
    trained = {text for text, _ in pairs_in(take(batches, 400))}
    inputs = {example.input_text for example in held_out.examples()}
    assert not trained & inputs and len(trained | inputs) == 60
    assert [found.shared for found in batches.overlap(held_out)] == [0, 0, 0]


@pytest.mark.parametrize("form", ["loaded", "streamed", "prepared"])
def test_eval_inputs_that_are_trained_on_are_counted(tmp_path, monkeypatch, form):
    train = write_pairs(tmp_path / "a.jsonl", [(f"in{n}", "x") for n in range(40)])
    seen = write_pairs(tmp_path / "b.jsonl", [(f"in{n}", "y") for n in (0, 39, 39, 40, 41)])
    unseen = write_pairs(tmp_path / "c.jsonl", [("in", "x")])
    settings = {"objective": "seq2seq", "eval": [{"path": seen, "name": "b"}, unseen]}
    if form == "streamed":
        monkeypatch.setattr("tpuframe.data.corpus.opening.SMALL_BYTES", 0)
    if form == "prepared":
        prepare(DataConfig(train=train, **settings), BYTES, train := str(tmp_path / "prepared"))
    batches = open_batches(train=train, prefix="say: ", **settings)
    held_out = EvalBatches(DataConfig(**settings), BYTES, batch_size=1)
    assert list(map(str, batches.overlap(held_out))) == [
        "b: 3 of 5 eval inputs also occur in the training data (60.0%), so its scores may be too "
        "good",
        f"{unseen}: 0 of 1 eval inputs also occur in the training data",
    ]
    if form == "streamed":
        monkeypatch.setattr(overlap, "_MOST_RECORDS", 10)
        assert "1 of 5 eval inputs also occur in the searched part" in str(
            batches.overlap(held_out)[0]
        )


def test_eval_records_with_an_empty_field_are_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tpuframe")
    path = write_lines(tmp_path / "a.csv", ["input,target,n", "a,b,1", "Total,,1"])
    EvalBatches(DataConfig(eval=path, objective="seq2seq"), BYTES, batch_size=1)
    assert "1 eval records have a field without text" in caplog.text


def test_held_out_documents_that_are_trained_on_are_counted(tmp_path):
    train = write_lines(tmp_path / "a.txt", ["one two three " * 9, "four"])
    config = DataConfig(eval=write_lines(tmp_path / "b.txt", ["one two three " * 9, "five"]))
    (found,) = open_batches(train=train).overlap(EvalBatches(config, BYTES, batch_size=1))
    assert (found.shared, found.total) == (1, 2)


def test_a_mixture_says_how_often_each_source_is_seen_and_can_follow_their_sizes(tmp_path):
    train = [
        {"path": write_pairs(tmp_path / f"{x}.jsonl", [(f"{x}{n}", x) for n in range(size)])}
        for x, size in (("a", 900), ("b", 100))
    ]
    settings = {"train": train, "objective": "seq2seq", "pack": False, "input_length": 8}
    even = open_batches(4, **settings)
    assert (
        "about 0.56 in an epoch, so some records go unused; data.size_exponent=1" in even.summary()
    )
    assert "about 10.00 in this run" in even.summary(steps=500)
    by_size = open_batches(4, size_exponent=1, **settings)
    assert by_size.summary().count("about 1.00 in an epoch") == 2
    assert len(set(pairs_in(take(by_size, 250)))) > 960
    assert by_size.fingerprint() != even.fingerprint()
    assert "75% of the rows" in open_batches(4, size_exponent=0.5, **settings).summary()


@pytest.mark.parametrize("split", ["train", "eval", "holdout", None])
@pytest.mark.parametrize(
    ("names", "card", "message"),
    [
        ("", None, r"no data file \(.*\)$"),
        ("train.en train.de", None, "only train.de, train.en.*data.input_field=en"),
        ("", card_of({"config_name": "default"}), "no such data file|no data file|no holdout"),
    ],
)
def test_a_folder_without_data_files_is_refused(tmp_path, names, card, message, split):
    with pytest.raises(DataError, match=message):
        taken(write_folder(tmp_path, names, card), split)


def test_the_log_names_no_other_files_where_there_are_none(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tpuframe")
    taken(write_folder(tmp_path, "train.jsonl"), "train")
    assert caplog.messages == [f"{tmp_path}: taking the train split, train.jsonl"]
