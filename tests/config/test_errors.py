import dataclasses

import pytest

from tpuframe import TPUConfig
from tpuframe.config import PositiveInt, Section
from tpuframe.errors import ConfigError
from tpuframe.run import load_config


def problems(*overrides):
    with pytest.raises(ConfigError) as caught:
        load_config("quickstart", overrides)
    return dict(caught.value.problems)


def test_all_problems_come_at_once_each_under_its_key():
    found = problems(
        "train.stpes=5",
        "train.learning_rate=1",
        "optimizer.name=adam",
        "tpu.batch_size_per_core=0",
        "tpu.tpu_version=v4",
        "tpu.num_cores=12",
        "data.pack=perhaps",
        "model.num_heads=6",
        "mesh.tensor=4",
        "modle.d_model=4",
    )
    assert "Did you mean 'train.steps'" in found.pop("train.stpes")
    assert "Did you mean 'optimizer.learning_rate'" in found.pop("train.learning_rate")
    assert "Did you mean 'adamw'" in found.pop("optimizer.name")
    assert "Did you mean 'model'" in found.pop("modle")
    assert "model.num_heads=6; valid sizes are 1, 2." in found.pop("mesh.tensor")
    assert set(found) == {"tpu.batch_size_per_core", "tpu.num_cores", "data.pack"}


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        ("train.steps=true", "train.steps", "whole number"),
        ("train.steps=1.5", "train.steps", "whole number"),
        ("train.steps=null", "train.steps", "whole number"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate", "above 0"),
        ("optimizer.beta1=0.5", "optimizer.beta1", "only adamw"),
        ("seed=-1", "seed", "from 0"),
        ("train=3", "train", "keys with values"),
        ("train.steps", "train.steps", "section.key=value"),
        ("task=recomender", "task", "'recommender'"),
        ("run_dir=s3://bucket", "run_dir", "gs://"),
        ("model.preset=t5-1.1-bas", "model.preset", "'t5-1.1-base'"),
        ("memory.remat=full", "memory", "custom"),
        ("train.profile_steps=[3]", "train.profile_steps", "first and the last"),
        ("tpu.num_cores=8 train.global_batch_size=12", "train.global_batch_size", "multiple of 8"),
        ("tpu.num_cores=8 mesh.data=3", "mesh", "8 device"),
        ("tpu.tpu_version=v4 tpu.num_cores=32", "tpu.enable_pod_coordination", "4 hosts"),
    ],
)
def test_a_bad_value_names_its_key_and_the_remedy(overrides, key, words):
    assert words in problems(*overrides.split())[key]


def test_sections_are_frozen_and_checked_in_python_too():
    with pytest.raises(dataclasses.FrozenInstanceError):
        TPUConfig().num_cores = 8
    with pytest.raises(ValueError, match="prefetch_depth: expected a whole number"):
        TPUConfig(prefetch_depth=-1)


@dataclasses.dataclass(frozen=True)
class Shape(Section):
    kind: str = "dot"

    @classmethod
    def variant(cls, values):
        return Circle if values.get("kind") == "circle" else cls


Circle = dataclasses.make_dataclass(
    "Circle", [("radius", PositiveInt)], bases=(Shape,), frozen=True, kw_only=True
)
Drawing = dataclasses.make_dataclass("Drawing", [("shape", Shape)], bases=(Section,), frozen=True)


def test_a_variant_decides_which_keys_exist_at_any_depth():
    values, circle = {"kind": "circle", "radius": "2"}, Circle(kind="circle", radius=2)
    assert Shape.from_mapping(values) == circle
    assert Drawing.from_mapping({"shape": values}) == Drawing(circle)
    assert Drawing(circle).to_mapping() == {"shape": {"kind": "circle", "radius": 2}}
    with pytest.raises(ConfigError, match=r"shape\.radius: unknown key"):
        Drawing.from_mapping({"shape": {"radius": 2}})
    with pytest.raises(ConfigError, match=r"shape\.radius: is required"):
        Drawing.from_mapping({"shape": {"kind": "circle"}})
    with pytest.raises(ConfigError, match="radius: expected a whole number above 0"):
        dataclasses.replace(circle, radius=0)
