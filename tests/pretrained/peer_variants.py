"""Run by test_peer_variants.py in a Python that has PyTorch: writes models, and their logits.

Usage: peer_variants.py FOLDER. FOLDER/variants.json says what to write, by name.
"""

import json
import pathlib
import shutil
import sys

import peft
import torch
import transformers

T5 = {"vocab_size": 48, "d_model": 16, "d_ff": 24, "d_kv": 6, "num_heads": 2, "num_layers": 1}
T5 |= {"decoder_start_token_id": 0}
GEMMA = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
GEMMA |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
GEMMA |= {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
UNTIED = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
CONFIGS = {
    "t5": lambda: transformers.T5Config(**T5),
    "flan": lambda: transformers.T5Config(**UNTIED),
    "mt5": lambda: transformers.MT5Config(**UNTIED),
    "umt5": lambda: transformers.UMT5Config(**UNTIED),
    "t5gemma": lambda: transformers.T5GemmaConfig(encoder=GEMMA, decoder=GEMMA, vocab_size=48),
    "t5gemma2": lambda: transformers.T5Gemma2Config(
        encoder={"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 4},
        decoder=GEMMA,
    ),
}


def shaken(model):
    """Stands for training: every trainable weight moves."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.2 * torch.randn_like(weight))
    return model


def load(folder, rows=None):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def base_folder(home, family):
    folder = home / f"base-{family}"
    if not folder.exists():
        model = transformers.AutoModelForSeq2SeqLM.from_config(CONFIGS[family]())
        if family in ("flan", "mt5", "umt5"):
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
        shaken(model).save_pretrained(folder)
    return folder


def write(folder, family, lora=None, rows=None, merged=False, config=None):
    """Writes a variant of a family's model, and returns it as its library loads it."""
    base = base_folder(folder.parent, family)
    if lora is None:
        shutil.copytree(base, folder)
        values = json.loads((folder / "config.json").read_text())
        for path, value in config.items():
            *outer, key = path.split(".")
            section = values
            for name in outer:
                section = section[name]
            section[key] = value
        (folder / "config.json").write_text(json.dumps(values))
        return load(folder)
    settings = peft.LoraConfig(**{"task_type": "SEQ_2_SEQ_LM", "r": 2, "lora_alpha": 3} | lora)
    model = shaken(peft.get_peft_model(load(base, rows), settings))
    (model.merge_and_unload() if merged else model).save_pretrained(folder)
    return load(folder) if merged else peft.PeftModel.from_pretrained(load(base, rows), folder)


if __name__ == "__main__":
    home, logits = pathlib.Path(sys.argv[1]), {}
    asked = json.loads((home / "variants.json").read_text())
    ids = {name: torch.tensor(values) for name, values in asked["ids"].items()}
    torch.manual_seed(0)
    with torch.no_grad():
        for name, variant in asked["variants"].items():
            try:
                logits[name] = write(home / name, **variant).eval()(**ids).logits.tolist()
            except Exception as error:  # So that one variant does not hide the others.
                logits[name] = repr(error)
    (home / "logits.json").write_text(json.dumps(logits))
