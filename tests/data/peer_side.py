"""Writes and loads data with `datasets` and pandas. It runs in the peers' own Python."""

import json
import pathlib
import sys


def write_data_set(folder, recipe):
    """As `save_to_disk` does, or as `push_to_hub` lays out a repository and its card."""
    import datasets
    import huggingface_hub
    from datasets.utils.metadata import MetadataConfigs

    card = huggingface_hub.DatasetCardData()
    for subset, splits in recipe["subsets"].items():
        parts = {x: datasets.Dataset.from_dict({"text": texts}) for x, texts in splits.items()}
        if recipe["writer"] == "save_to_disk":
            return datasets.DatasetDict(parts).save_to_disk(folder)
        own = "data" if subset == "default" else subset
        for split, part in parts.items():
            for index in range(2):
                part.shard(2, index).to_parquet(
                    folder / own / f"{split}-0000{index}-of-00002.parquet"
                )
        files = [{"split": split, "path": f"{own}/{split}-*"} for split in parts]
        MetadataConfigs({subset: {"data_files": files}}).to_dataset_card_data(card)
    (folder / "README.md").write_text(f"---\n{card.to_yaml()}\n---\n")


def load_splits(cases):
    """For each folder and subset, the texts of each split, or the error of `datasets`."""
    import datasets

    datasets.disable_progress_bars()
    for case in cases:
        folder, recipe = pathlib.Path(case["folder"]), case.get("recipe")
        if recipe:
            write_data_set(folder, recipe)
        try:
            if (folder / "dataset_dict.json").exists():
                loaded = datasets.load_from_disk(folder)
            else:
                loaded = datasets.load_dataset(str(folder), case["subset"])
            yield {str(split): sorted(part["text"]) for split, part in loaded.items()}
        except (ValueError, FileNotFoundError) as error:
            yield repr(error)


def write_tables(tables):
    import pandas

    for table in tables:
        frame = pandas.DataFrame(table["rows"], columns=table["names"])
        yield frame.to_csv(table["path"], **table["options"])


if __name__ == "__main__":
    function = {"load_splits": load_splits, "write_tables": write_tables}[sys.argv[1]]
    print(json.dumps(list(function(json.load(sys.stdin)))))
