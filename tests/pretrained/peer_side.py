"""Run by test_transformers_loads.py in a Python that has PyTorch: requests in, answers out."""

import json
import pathlib
import sys

import peft
import torch
import transformers


def answer(folder, texts, base=None, rows=None, has_model=True, trains=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts)["input_ids"]
    found = {"ids": ids, "texts": tokenizer.batch_decode(ids, skip_special_tokens=True)}
    if not has_model:
        return found
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base or folder)
    if base:
        model.resize_token_embeddings(rows, mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, folder)
    inputs = torch.tensor(ids[:1])
    targets = {"labels" if trains else "decoder_input_ids": inputs}
    logits = model.train(trains)(input_ids=inputs, **targets).logits
    return found | {"logits": logits.float().tolist(), "dtype": str(logits.dtype)}


if __name__ == "__main__":
    requests, answers = map(pathlib.Path, sys.argv[1:])
    with torch.no_grad():
        asked = json.loads(requests.read_text())
        answers.write_text(json.dumps({name: answer(**r) for name, r in asked.items()}))
