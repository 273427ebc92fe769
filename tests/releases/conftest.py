import pytest


@pytest.fixture(scope="session")
def release_models(tmp_path_factory):
    """The folder in which `write_model` keeps what it has written."""
    return tmp_path_factory.mktemp("release-models")
