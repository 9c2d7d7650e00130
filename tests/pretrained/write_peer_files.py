"""Wrote the files in peer_files/, with PyTorch 2.13, transformers 5.27.1 and PEFT."""

import json
import pathlib

import peft
import torch
import transformers

HERE = pathlib.Path(__file__).parent
OUT = HERE / "peer_files"
INPUTS, DECODER_INPUTS = torch.tensor([[9, 20, 17, 38, 5, 1]]), torch.tensor([[0, 44, 3]])


def write_pickles():
    """Views of one storage: whole, offset, transposed, stepped and repeated."""
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = torch.nn.Linear(1, 1, bias=False).state_dict()
    tensors.update(weight=whole, rows=whole[1:3], transposed=whole.T, stepped=whole[::2, 1::2])
    tensors.update(repeated=whole[1].expand(2, 6), half=whole.half(), brain=whole.bfloat16())
    torch.save(tensors, OUT / "zip.bin")
    torch.save(tensors, OUT / "older.bin", _use_new_zipfile_serialization=False)


def write_adapter():
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(HERE / "cases/no-sentinels/model")
    settings = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM",
        r=2,
        lora_alpha=3,
        target_modules=["q", "wo"],
        rank_pattern={"wo": 4},
        alpha_pattern={"wo": 1},
        use_rslora=True,
        init_lora_weights=False,
    )
    model = peft.get_peft_model(base, settings).eval()
    model.peft_config["default"].base_model_name_or_path = "../cases/no-sentinels/model"
    model.save_pretrained(OUT / "adapter", save_embedding_layers=False)
    (OUT / "adapter/README.md").unlink()
    return model(input_ids=INPUTS, decoder_input_ids=DECODER_INPUTS).logits[0, :, :4].tolist()


def encode():
    model = transformers.T5EncoderModel.from_pretrained(HERE / "cases/no-sentinels/model")
    model.save_pretrained(OUT / "encoder")
    return model(input_ids=INPUTS).last_hidden_state[0, :, :4].tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    OUT.mkdir(exist_ok=True)
    write_pickles()
    (OUT / "expected.json").write_text(
        json.dumps({"adapter": write_adapter(), "encoder": encode()})
    )
