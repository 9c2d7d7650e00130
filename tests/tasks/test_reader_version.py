import pytest

from tpuframe.config import yaml_text
from tpuframe.run import load_config
from tpuframe.tasks.resolution import Reading, resolve


@pytest.mark.parametrize("name", ["quickstart", "recommender"])
@pytest.mark.parametrize("stored", [None, 1, 2])
def test_a_resume_keeps_the_version_that_the_run_began_with(name, stored, tmp_path):
    config = load_config(name, [f"run_dir={tmp_path}"])
    values = config.to_mapping()
    del values["data"]["reader_version"]
    values["data"] |= {"reader_version": stored} if stored else {}
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    (tmp_path / "config.yaml").write_text(yaml_text.dump(values))
    assert resolve(config, Reading.EVERYTHING).data.reader_version == 2
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    assert resolve(config, Reading.EVERYTHING).data.reader_version == (stored or 1)
