import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from toys import shapes_data, trained_cnn

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def assets():
    """Real images and third-party classifiers, which the repository does not carry."""
    if not os.environ.get("FEINT_ASSETS"):
        pytest.skip("FEINT_ASSETS is not set")
    return Path(os.environ["FEINT_ASSETS"]).resolve()


@pytest.fixture(scope="session")
def hub():
    if not os.environ.get("FEINT_TEST_HUB"):
        pytest.skip("FEINT_TEST_HUB is not set")


@pytest.fixture
def cnn():
    return trained_cnn()


@pytest.fixture
def shapes():
    return shapes_data(24, seed=1)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch, request):
    if "assets" in request.fixturenames:
        request.getfixturevalue("assets")
    monkeypatch.chdir(tmp_path)
