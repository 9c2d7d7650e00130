"""Version 2 of the saved tokenizer, one sample of each kind, with what each gave when saved."""

import json
import pathlib

import pytest

from tpuframe.data import load_tokenizer

SAMPLES = pathlib.Path(__file__).with_name("v2_tokenizer")
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED)
def test_it_gives_the_same_ids(kind):
    tokenizer = load_tokenizer(SAMPLES / kind)
    ids = tokenizer.encode("small river<sep> <extra_id_0> 42", sentinels=True).tolist()
    found = {"fingerprint": tokenizer.fingerprint, "controls": tokenizer.controls, "ids": ids}
    assert json.loads(json.dumps(found)) == EXPECTED[kind]
