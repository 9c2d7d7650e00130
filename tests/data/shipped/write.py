"""Wrote these samples, with `datasets` 5.2.0. Their text is made up."""

import pathlib

from datasets import ClassLabel, Dataset, DatasetDict, Features, Translation, Value

HERE = pathlib.Path(__file__).parent
THINGS = {"river": "Fluss", "stone": "Stein", "tree": "Baum", "path": "Weg", "hill": "Hügel"}


def splits(rows, features=None, test=None):
    parts = {"train": rows[:3], "validation": rows[3:], **({"test": test} if test else {})}
    return DatasetDict({name: Dataset.from_list(x, features) for name, x in parts.items()})


pairs = [{"translation": {"de": f"der {de}", "en": f"the {en}"}} for en, de in THINGS.items()]
splits(pairs, Features(translation=Translation(["de", "en"]))).save_to_disk(HERE / "wmt")

questions = [
    {
        "id": thing,
        "context": f"A {thing} is near.",
        "question": "What is near?",
        "answers": {"text": [thing, f"A {thing}"], "answer_start": [2, 0]},
    }
    for thing in THINGS
]
splits(questions).save_to_disk(HERE / "squad", num_shards={"train": 2, "validation": 1})

labels = ClassLabel(names=["negative", "positive"])
features = Features(sentence=Value("string"), label=labels, idx=Value("int32"))
reviews = [
    {"sentence": f"a {('dull', 'fine')[i % 2]} {thing}", "label": i % 2, "idx": i}
    for i, thing in enumerate(THINGS)
]
unlabelled = [{"sentence": "a new road", "label": -1, "idx": 0}]
for name, part in splits(reviews, features, unlabelled).items():
    part.to_parquet(HERE / "sst2" / f"{name}-00000-of-00001.parquet")
