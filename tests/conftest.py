"""``--no-extras`` runs tests where only the required dependencies are installed."""

from contextlib import contextmanager

import pytest
import torch

from prunus.base.extras import EXTRA_OF, EXTRAS

OPTIONAL = {*EXTRAS, *EXTRA_OF, "onnx", "onnxruntime", "peft", "scipy", "tokenizers", "torchao"}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_addoption(parser):
    help_ = "Skip the tests that import an optional package which is not installed."
    parser.addoption("--no-extras", action="store_true", help=help_)


@contextmanager
def skipping(config):
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        is_optional = isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL
        if is_optional and config.getoption("--no-extras"):
            pytest.skip(f"needs {cause.name}", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping(self.config):
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with skipping(item.config):
        return (yield)


pytest_runtest_setup = pytest_runtest_call
