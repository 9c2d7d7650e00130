"""Run by test_transformers.py in an interpreter that has PyTorch: requests in, answers out."""

import json
import pathlib
import sys

import torch
import transformers


def answer(folder, texts, searches, resave_in):
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, output_loading_info=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    logits = model(**batch, decoder_input_ids=batch["input_ids"][:, :3]).logits
    outputs = []
    for search in searches:
        rows = model.generate(**batch, **search)[:, 1:].tolist()
        outputs.append([row[: row.index(1) + 1] if 1 in row else row for row in rows])
    model.save_pretrained(resave_in, max_shard_size="100KB")
    tokenizer.save_pretrained(resave_in)
    return {
        "faults": [str(fault) for faults in report.values() for fault in faults],
        "ids": tokenizer(texts)["input_ids"],
        "logits": logits.tolist(),
        "outputs": outputs,
    }


if __name__ == "__main__":
    requests, answers = map(pathlib.Path, sys.argv[1:])
    with torch.no_grad():
        answers.write_text(json.dumps([answer(**r) for r in json.loads(requests.read_text())]))
