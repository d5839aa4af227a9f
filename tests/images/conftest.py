import functools

import huggingface_hub
import pytest

from tests.images.vlms import build_vlm, mixed_rows


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return functools.cache(lambda kind="idefics3", **text: build_vlm(tmp_path_factory.mktemp(kind), kind, **text))


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return mixed_rows(tmp_path_factory.mktemp("images"))


@pytest.fixture(autouse=True)
def own_assets(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.utils._cache_assets, "HF_ASSETS_CACHE", tmp_path / "assets")
