import contextlib

import pytest

from tests.post_training.support import write_files


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("post_training")
    write_files(folder)
    with contextlib.chdir(folder):
        yield folder
