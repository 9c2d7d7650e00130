import pytest

from tests.models.t5.tiny_checkpoints import write_checkpoint
from tests.search import support
from tests.tasks.text.test_fine_tuning import TENSORS


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), TENSORS)


@pytest.fixture(scope="session")
def cosines(model, tmp_path_factory):
    return support.cosines(model, tmp_path_factory.mktemp("vectors"))
