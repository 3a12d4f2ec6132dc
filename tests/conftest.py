"""``--no-extras`` runs tests where only the required dependencies are installed."""

import pytest

from prunus.extras import EXTRA_OF, EXTRAS

OPTIONAL = {*EXTRAS, *EXTRA_OF, "onnx", "onnxruntime", "peft", "tokenizers", "torchao"}


def pytest_addoption(parser):
    help_ = "Skip the tests that import an optional package which is not installed."
    parser.addoption("--no-extras", action="store_true", help=help_)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        is_optional = isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL
        if is_optional and item.config.getoption("--no-extras"):
            pytest.skip(f"needs {cause.name}")
        raise


pytest_runtest_setup = pytest_runtest_call
