"""Runs in an interpreter that has PyTorch, and answers for the models of seeded.py.

`python transformers_side.py golden.json` records the golden values. With a folder after that, it
answers for the exports in it instead.
"""

import copy
import json
import pathlib
import sys
import tempfile

import safetensors.torch
import seeded
import torch
import transformers


def load(folder):
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    return model, sorted(str(fault) for faults in report.values() for fault in faults)


def save_seeded(values, folder):
    """Lets transformers choose the names and shapes, and then fills in the seeded weights."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    file = folder / "model.safetensors"
    shapes = {name: list(x.shape) for name, x in safetensors.torch.load_file(file).items()}
    if values["model_type"] == "umt5":  # As published, with a head of its own.
        shapes["lm_head.weight"] = shapes["shared.weight"]
    tensors = {name: torch.tensor(seeded.weight(name, shape)) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return shapes


def answer(folder, shapes):
    model, faults = load(folder)
    logits, greedy = [], []
    for inputs, targets in zip(seeded.INPUTS, seeded.TARGETS, strict=True):
        ids, labels = torch.tensor([inputs]), torch.tensor([targets])
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        found = model(input_ids=ids, decoder_input_ids=shifted).logits[0]
        torch.nn.functional.cross_entropy(found, labels[0], reduction="sum").backward()
        logits.append([[round(x, 5) for x in row] for row in found[:, ::8].tolist()])
        output = model.generate(ids, max_new_tokens=seeded.NEW_TOKENS, do_sample=False)
        greedy.append(output[0, 1:].tolist())
    # Loading renames some weights, so their values say which is which.
    gradients = {p.flatten()[0].item(): p.grad for p in model.parameters()}
    found = {n: gradients.get(seeded.weight(n, x).flat[0].item()) for n, x in shapes.items()}
    norms = {name: float(f"{x.norm():.6g}") for name, x in found.items() if x is not None}
    return {"faults": faults, "logits": logits, "greedy": greedy, "gradient_norms": norms}


if __name__ == "__main__":
    answers = {}
    for family, values in seeded.CONFIGS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = pathlib.Path(scratch)
            shapes = save_seeded(values, folder)
            config = json.loads((folder / "config.json").read_text())
            folder = pathlib.Path(sys.argv[2], family) if sys.argv[2:] else folder
            answers[family] = {"config": config, "shapes": shapes, **answer(folder, shapes)}
    lines = [f"{json.dumps(family)}: {json.dumps(found)}" for family, found in answers.items()]
    pathlib.Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
