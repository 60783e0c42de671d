"""Fixtures of a saved model, which `conftest.py` offers to every test."""

import shutil

import pytest

import jaxshard as js
from tests.support import tiny


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A tiny GPT-2's folder, not to be changed, and its weights."""
    model, folder = tiny(), tmp_path_factory.mktemp("saved")
    js.save_pretrained(model, folder)
    (folder / "tokenizer.json").write_text('{"mine": true}')
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    return folder, js.state_dict(model)


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of that folder."""
    return shutil.copytree(saved[0], tmp_path / "a model")
