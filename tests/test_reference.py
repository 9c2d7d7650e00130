"""docs/reference.md lists every public name, and no other."""

import importlib
import pathlib
import re

import pytest

from tpuframe import errors

ROOT = pathlib.Path(__file__).parents[1]
SECTIONS = dict(
    re.findall(
        r"^## `(\S+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/reference.md").read_text(), re.M | re.S
    )
)
WITHOUT_ALL = {
    "tpuframe.errors": [name for name, x in vars(errors).items() if hasattr(x, "with_traceback")],
    "tpuframe.run.train": ["train"],
}
# Their `__all__` serves the package itself; what users need of them is exported higher up.
INTERNAL = {
    "tpuframe.checkpoint.trackers",
    "tpuframe.cli.config",
    "tpuframe.config",
    "tpuframe.data.records",
    "tpuframe.data.tokenizers",
    "tpuframe.kernels.flash",
    "tpuframe.kernels.ring",
    "tpuframe.parallel.mesh",
}


def test_every_module_that_exports_names_has_a_section():
    exporting = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in ROOT.glob("tpuframe/**/*.py")
        if re.search(r"\b__all__ =", file.read_text())
    }
    assert set(SECTIONS) == (exporting - INTERNAL) | set(WITHOUT_ALL)


@pytest.mark.parametrize("name", SECTIONS)
def test_a_section_lists_its_modules_names(name):
    module = importlib.import_module(name)
    cells = re.findall(r"^\| (`.*?`) \| \S.* \|$", SECTIONS[name], re.MULTILINE)
    listed = re.findall(r"`(\w+)`", "".join(cells))
    assert sorted(listed) == sorted(WITHOUT_ALL.get(name) or module.__all__)
    assert all(hasattr(module, member) for member in listed)
