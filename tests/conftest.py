"""Fixtures for the mock hub, and for what may be absent: the reference corpus, llama.cpp, Chromium and two packages."""

import os
import shutil
from pathlib import Path

import pytest
from mock_hub import Hub, serve
from support import ROOT


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files beside the checkout."""
    folder = ROOT.parent / "shared"
    if os.environ.get("GGKIT_NO_SHARED") or not (folder / "check-corpus").exists():
        pytest.skip("no ../shared")
    return folder


@pytest.fixture(scope="session")
def llama():
    """The folder that holds llama.cpp's programs."""
    folder = os.environ.get("LLAMA_BIN")
    if not folder:
        pytest.skip("LLAMA_BIN does not name llama.cpp's programs")
    return Path(folder)


@pytest.fixture(scope="session")
def gguf():
    return pytest.importorskip("gguf", reason="no gguf package")


@pytest.fixture(scope="session")
def openai():
    return pytest.importorskip("openai", reason="no openai package")


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium")


def pytest_configure(config):
    config.addinivalue_line("markers", "outside: needs ../shared, llama.cpp, Chromium, or the gguf or openai package")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shared", "llama", "gguf", "openai", "chromium"} & set(item.fixturenames):
            item.add_marker("outside")


@pytest.fixture(scope="module")
def hub_servers():
    yield from serve()


@pytest.fixture
def hub(hub_servers, tmp_path):
    return Hub(hub_servers, tmp_path)
