import functools
import gc
import itertools
import os

import pytest
import torch
import transformers

from lit_rlhf.engines.vllm_options import vllm_is_installed
from lit_rlhf.errors import UsageWarning
from lit_rlhf.parallel.dims import ONE_PROCESS, activate
from tests.parallel.launch import share_cores_calmly
from tests.tiny import ROOT, Run, build_model

# Tiny models gain nothing from threads, and stall when the cores are shared.
torch.set_num_threads(1)
share_cores_calmly()  # the ranks that tests start inherit it
transformers.logging.disable_progress_bar()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "vllm_policy" in item.fixturenames:
            item.add_marker("vllm")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not vllm_is_installed():
        (pytest.fail if os.environ.get("LIT_RLHF_REQUIRE_VLLM") else pytest.skip)("needs vLLM: make test-vllm")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a tiny Llama."""
    return functools.cache(lambda name="gpt2": build_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(autouse=True)
def plain_dims():
    """A run leaves its precision behind, for the reward models of its process."""
    activate(ONE_PROCESS)


@pytest.fixture
def fit(tmp_path, tiny):
    numbers = itertools.count()

    def fit(architecture="gpt2", folder=None, policy=None, **options):
        return Run(folder or tmp_path / f"run{next(numbers)}", policy or tiny(architecture), **options)

    return fit


@pytest.fixture
def usage_warnings(recwarn):
    """Gives our own so far. Another test's garbage may raise others at any time."""
    return lambda: [str(each.message) for each in recwarn if each.category is UsageWarning]


@pytest.fixture
def shared():
    """Data that the project may not redistribute."""
    if not (ROOT.parent / "shared/data/gsm8k").is_dir():
        pytest.skip("needs ../shared, which is not part of the repository")
    return ROOT.parent / "shared"
