"""A gated model's refusal, and how little of a hub model a check reads."""

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save_file

from tests.hub_stand_in import GATE, serving
from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tpuframe import hub
from tpuframe.cli import main
from tpuframe.errors import RunError, UserError
from tpuframe.models.loading import open_pretrained


@pytest.fixture
def use(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def point_at(server):
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(server.url)

    return point_at


def test_a_gated_model_names_its_licence_and_the_token(tmp_path, use):
    with serving(tmp_path, token="unknown") as server:
        use(server)
        with pytest.raises(UserError) as refusal:
            open_pretrained("a/b")
    assert all(part in str(refusal.value) for part in (GATE, "licence", "HF_TOKEN"))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("head", ["absent", "copy", "own"])
def test_the_header_tells_whether_the_head_is_tied(tmp_path, use, head, ranges):
    folder = write_checkpoint(tmp_path / "m", make_tensors(), tie_word_embeddings=True)
    tensors = load_file(file := folder / "model.safetensors")
    table = np.random.default_rng(0).normal(size=(40_000, 16)).astype(np.float32)
    tensors |= {"shared.weight": table, "lm_head.weight": table + (head == "own")}
    save_file({n: x for n, x in tensors.items() if head != "absent" or "lm_head" not in n}, file)
    with serving(folder, ranges=ranges) as server, hub.fetching("headers"):
        use(server)
        config = open_pretrained("a/b").config
    assert config == open_pretrained(str(folder)).config
    assert config.tie_embeddings == (head != "own")
    assert not any((tmp_path / "cache").rglob("*.safetensors"))
    assert server.sent < table.nbytes / 8 or not ranges


def test_a_check_reads_the_revision_that_a_name_gives(tmp_path, use):
    folder = write_checkpoint(tmp_path / "m", make_tensors(), tie_word_embeddings=True)
    expected = open_pretrained(str(folder)).config
    with serving(folder, revision="v2") as server, hub.fetching("headers"):
        use(server)
        assert open_pretrained("a/b@v2").config == expected
        weights = hub.ModelFiles("a/b@v2").find("model.safetensors")
        assert str(weights) == f"{server.url}/a/b/resolve/v2/model.safetensors"
    with hub.fetching("nothing"):
        assert hub.ModelFiles("a/b@v2").read("config.json") == (folder / "config.json").read_bytes()
        with pytest.raises(RunError, match="has not been downloaded"):
            hub.ModelFiles("a/b").find("config.json")


def test_config_asks_no_hub(tmp_path, use, capsys):
    with serving(tmp_path, token="unknown") as server:
        use(server)
        assert main(["config", "t5_1_1_base"]) == 0
    assert "left unchecked" in capsys.readouterr().err
