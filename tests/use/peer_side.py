"""Run in a Python that has transformers and CTranslate2: follows each export's model card."""

import gc
import json
import pathlib
import re
import shlex
import sys

from ctranslate2.converters import transformers as converter


def follow_card(folder, inputs):
    found, card = {}, pathlib.Path(folder, "README.md").read_text()
    for library, section in re.findall(r"^## With (\w+)\n(.*?)(?=^## |\Z)", card, re.M | re.S):
        blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", section, re.M | re.S))
        if "sh" in blocks:
            sys.argv = shlex.split(blocks["sh"])
            gc.freeze()  # The converter collects garbage after every layer, which is slow.
            converter.main()
        if library != "tpuframe":
            exec(blocks["python"], names := {})
            found[library] = [names["generate"](x) for x in inputs]
    return found


if __name__ == "__main__":
    requests, answers = map(pathlib.Path, sys.argv[1:])
    asked = json.loads(requests.read_text())
    answers.write_text(json.dumps({folder: follow_card(folder, x) for folder, x in asked.items()}))
