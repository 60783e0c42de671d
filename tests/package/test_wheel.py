import json
import os

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.package


def test_it_is_installed_whole_and_needs_no_extra(shell):
    program = """
import importlib.metadata, importlib.util, json, sys, jaxshard as js
js.from_pretrained
files = [file.name for file in importlib.metadata.files("jaxshard")]
print(json.dumps([js.__file__, files, list(sys.modules), importlib.util.find_spec("torch")]))
"""
    place, files, imported, torch = json.loads(shell("python -", program))
    assert "site-packages" in place and torch is None
    assert {"py.typed", "LICENSE"} <= set(files)
    assert not {"matplotlib", "skimage"} & set(imported)


def test_the_help_imports_nothing_heavy(shell):
    log = shell("python -X importtime -m jaxshard --help 2>&1")
    assert "Find meshes" in log and "numpy" not in log
    assert shell("jaxshard --version").startswith("jaxshard 0.")


@pytest.mark.wide
@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_a_notebook_runs(name, tmp_path, monkeypatch, request):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    if "grpo" in name and not os.environ.get("RENEW_NOTEBOOKS"):  # which takes minutes
        request.getfixturevalue("shell")  # a tiny model lies there under the published name
        for cell in notebook.cells:
            cell.source = cell.source.replace("range(1, 21)", "range(9, 11)")
    for variable in list(os.environ):  # the tests' own settings, which a user does not have
        if variable.startswith(("JAX_", "XLA_", "PJRT_", "OMP_", "PYTHONPATH")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900, record_timing=False)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any(
        "image/jpeg" in o.get("data", ()) or "image/png" in o.get("data", ()) for o in outputs
    )
    assert len(nbformat.writes(notebook)) < 400_000
    if os.environ.get("RENEW_NOTEBOOKS"):
        for cell in notebook.cells:  # warnings name this machine's paths
            cell.get("outputs", [])[:] = [
                o for o in cell.get("outputs", []) if o.get("name") != "stderr"
            ]
        nbformat.write(notebook, ROOT / "notebooks" / name)
