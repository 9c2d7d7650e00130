"""The docs' examples run, their commands parse, their links resolve, and their keys exist."""

import collections
import pathlib
import re
import shlex

import pytest

from tpuframe import MemoryConfig, cli
from tpuframe.config.section import dotted_keys
from tpuframe.config.sources import bundled_configs, parse_overrides
from tpuframe.config.values import untyped
from tpuframe.models.registry import family_names, get_family
from tpuframe.run import load_config
from tpuframe.tasks import registry
from tpuframe.tasks.text.config import TextRunConfig

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CLASSES = [registry.config_class({"task": task}) for task in (*registry._TASKS, "module:factory")]
KEYS = {key for cls in CLASSES for key in dotted_keys(cls)} | {
    f"model.{key}" for name in family_names() for key in dotted_keys(get_family(name).config)
}


def blocks(page, language):
    pattern = rf"(?<!<!-- not run -->\n)^```{language}\n(.*?)^```"
    return re.findall(pattern, PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec", dont_inherit=True), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for line in "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines():
        if line.startswith("tpuframe "):
            _, args = cli._parse(shlex.split(re.split(r" [|>] ", line)[0], comments=True)[1:])
            overrides = getattr(args, "overrides", [])
            assert {word.partition("=")[0] for word in overrides} <= KEYS, line
            if line.split()[1] in ("train", "config") and args.config in bundled_configs():
                load_config(args.config, overrides)


def test_the_objective_in_the_manual_is_the_tested_example():
    example = (ROOT / "examples/ranking.py").read_text()
    assert example[example.index("MARGIN = ") :] in PAGES["architecture.md"].read_text()


def prose(path):
    """A page without its code blocks, in which `#` starts no heading and `](` no link."""
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(path):
    """The anchors that GitHub gives a page's headings. It numbers those that repeat."""
    counts = collections.Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    )
    return {f"{name}-{i}" if i else name for name, count in counts.items() for i in range(count)}


def broken_links(path):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", prose(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert broken_links(PAGES[page]) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "b.md").write_text("# `tpu`, Flax's\n## Keys\n## Keys\n```sh\n# comment\n```\n")
    good = ["b.md", "b.md#tpu-flaxs", "b.md#keys-1", "#top", "https://example.org/#x"]
    bad = ["c.md", "b.md#keys-2", "b.md#comment", "#keys"]
    (tmp_path / "a.md").write_text("# Top\n" + " ".join(f"[x]({link})" for link in good + bad))
    assert broken_links(tmp_path / "a.md") == bad


def test_every_key_is_documented_and_every_documented_key_exists():
    text = "".join(page.read_text() for page in PAGES.values())
    assert [key for key in sorted(KEYS) if f"`{key}`" not in text] == []
    sections = "|".join({key.split(".")[0] for key in KEYS if "." in key})
    in_tables = re.findall(rf"^\| `((?:{sections})\.[a-z_.0-9]+)` \|", text, re.MULTILINE)
    assert set(in_tables) <= KEYS


def test_the_documented_defaults_are_the_real_ones():
    defaults = TextRunConfig().to_mapping() | {"memory": MemoryConfig().to_mapping()}
    table = PAGES["configuration.md"].read_text()
    rows = re.findall(r"^\| `(\w+\.\w+)` \| `([^`]*)` \|", table, re.MULTILINE)
    assert len(rows) > 40
    for key, text in rows:
        section, name = key.split(".")
        written = untyped(parse_overrides([f"value={text}"]))["value"]
        assert defaults[section][name] == written, key
