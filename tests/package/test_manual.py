"""Every code block in the README and the docs, run as a user would paste it."""

import re
import textwrap

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.package

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
# Commands that cannot run from here, and what runs them.
ELSEWHERE = {
    "pip install .": "make test-package",
    "make demo": "tests/tools/test_finetune_example.py",
    "make test": ".ci/run, which also runs test-gpu's tests on the CPU",
    "srun python examples/finetune.py": "tests/sharding/test_several_hosts.py",
    "python -m benchmarks.gpu": "tests/benchmarks/test_gpu.py",
}


def blocks(page, language):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", PAGES[page], re.M | re.S)
    assert {kind for kind, _ in found} <= {"python", "sh", "text"}
    return [textwrap.dedent(code) for kind, code in found if kind == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    in_readme = ("jaxshard doctor",) * (page != "README.md")
    return [line for line in lines if not line.startswith(("#", *ELSEWHERE, *in_readme))]


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_python(page, shell):
    start = blocks("index.md", "python")[:1] if "index.md#the-loop" in PAGES[page] else []
    shell("python -", "\n".join(start + blocks(page, "python")))


@pytest.mark.parametrize("page", sorted(page for page in PAGES if commands(page)))
def test_commands(page, shell):
    for command in commands(page):
        post_training = page == "post-training.md"  # a random model has nothing to prefer
        shorter = " --top 1 --scan-layers" * command.startswith("jaxshard plan")
        printed = shell(command + shorter + " --steps 2" * post_training)
        if command.startswith("jaxshard plan"):
            assert re.search(r"^fits +yes", printed, re.M)
        if post_training:
            figures = re.findall(r"held-out (loss|reward) (\d\d?\.\d+)", printed)
            assert len(figures) == 2 and "wrote out/" in printed
            assert figures[0] != figures[1] or figures[0] == ("reward", "0.000")
        elif command.startswith("python examples"):
            losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
            assert losses[-1] < losses[0] and "wrote out/" in printed


def test_the_site_builds_with_every_public_name(shell, tmp_path):
    shell(f"mkdocs build --strict --config-file '{ROOT}/mkdocs.yml' --site-dir '{tmp_path}/site'")
    reference = (tmp_path / "site/api/index.html").read_text()
    names = shell(
        "python -c 'import jaxshard as js; print(*js.__all__, *js.layers.__all__)'"
    ).split()
    shown = set(re.findall(r'id="jaxshard[\w.]*\.(\w+)"', reference))
    assert set(names) - shown <= {"models"}
