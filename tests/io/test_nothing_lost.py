"""Writes that are killed, or that run out of room."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

import jaxshard as js
from jaxshard.io.convert import convert, export
from jaxshard.io.formats import orbax_arrays, safetensors
from jaxshard.io.sources.source import Source
from tests.support import SHARDED, assert_close, mesh_of, run_python, wide
from tests.support.files import names_in
from tests.support.steps import flip_a_bit

# With no PyTorch, it writes a folder, then fails to write others under a limit on file size, and
# at last kills itself as it reads the tenth tensor for writing.
PROGRAM = """
import itertools, os, resource, signal, sys
sys.modules["torch"] = None
import jaxshard as js
from jaxshard.io import convert
from jaxshard.core import tensors

command, source, *targets = sys.argv[1:]
model = js.from_pretrained(source)
write = getattr(convert, command, lambda _, target, **options: js.save_pretrained(model, target))
write(source, source + "-copy")
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, -1))
for target in targets:
    try:
        write(source, target, overwrite=True)
    except OSError as error:
        print(error)
if command == "save":
    with js.Checkpoints(source + "-steps") as checkpoints:
        try:
            checkpoints.save(2, model), checkpoints.wait()
        except OSError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        print(checkpoints.steps), checkpoints.save(3, model)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
print(sorted(os.listdir(targets[0])), os.path.exists(targets[1]), flush=True)
reads, read = itertools.count(), tensors.Tensor.read
tensors.Tensor.read = lambda t: read(t) if next(reads) < 10 else signal.raise_signal(9)
write(source, targets[0], overwrite=True)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("command", [wide("convert"), wide("export"), "save"])
def test_writing_needs_no_pytorch_and_survives_a_full_disk_and_a_kill(
    command, saved, folder, tmp_path
):
    source, before = shutil.copytree(saved[0], tmp_path / "source"), contents(folder)
    with js.Checkpoints(f"{source}-steps", keep=1) as checkpoints:
        checkpoints.save(1, js.from_pretrained(source))
    arguments = ("-c", PROGRAM, command, source, folder, tmp_path / "new")
    result = run_python(*arguments, check=False, JAX_COMPILATION_CACHE_DIR=None)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert_close(js.state_dict(js.from_pretrained(f"{source}-copy")), saved[1], 0)
    *failures, left = result.stdout.splitlines()
    if command == "save":
        assert (failures.pop(), checkpoints.steps) == ("[1]", [1, 3])
    assert len(failures) == 2 + (command == "save")
    assert all("File too large" in failure for failure in failures), failures
    assert left == f"{sorted(before)} False"
    assert contents(folder) == before and len(names_in(folder)) == len(before) + 1
    export(source, folder)  # which clears away what the kill left
    assert names_in(folder) == sorted(before)


def test_death_between_any_two_renames_leaves_the_old_model_or_the_new(
    saved, tmp_path, monkeypatch
):
    class Death(BaseException):
        pass

    halved = {name: value.astype("float16") for name, value in saved[1].items()}
    for fatal in itertools.count():
        folder, renames = shutil.copytree(saved[0], tmp_path / str(fatal)), itertools.count()

        def rename(path, target, renames=renames, fatal=fatal):
            if next(renames) == fatal:
                raise Death
            os.rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename)
            try:
                export(saved[0], folder, dtype="float16", max_shard_size="40KB")
                break
            except Death:
                pass
        if (folder / "config.json").exists():  # all that transformers would go by
            assert contents(folder) == contents(saved[0])
        found = {name: tensor.read() for name, tensor in Source.find(folder).tensors.items()}
        assert_close(found, halved if fatal else saved[1], 0)
        assert ("model.safetensors" in names_in(folder)) == (fatal == 0)
    assert fatal > 10


def test_convert_keeps_a_tokenizer_that_was_there_alone(saved, tmp_path):
    (tmp_path / "tokenizer.json").write_text("added tokens")
    export(saved[0], tmp_path)
    export(saved[0], tmp_path)
    assert (tmp_path / "tokenizer.json").read_text() == "added tokens"


@pytest.mark.parametrize("rewrite", [convert, export])
def test_a_copy_that_does_not_read_back_replaces_nothing(rewrite, folder, monkeypatch):
    join, write_file = orbax_arrays.join, safetensors.write_file

    def join_and_harm(store, *arguments):
        join(store, *arguments)
        flip_a_bit(Path(store.path), "ocdbt.process_0")

    def write_and_cut(path, tensors):
        write_file(path, tensors)
        os.truncate(path, path.stat().st_size - 1)

    monkeypatch.setattr(orbax_arrays, "join", join_and_harm)
    monkeypatch.setattr(safetensors, "write_file", write_and_cut)
    before = contents(folder)
    with pytest.raises(OSError, match="does not read back whole"):
        rewrite(folder, folder, overwrite=True)
    assert contents(folder) == before and names_in(folder) == sorted(before)


@pytest.mark.parametrize("share", [wide(0.1), 0.5, wide(0.8)])
def test_a_flipped_bit_in_a_converted_folder_shows_in_sliced_reads(share, saved, tmp_path):
    convert(saved[0], tmp_path)
    flip_a_bit(tmp_path, "orbax", share)
    with pytest.raises(ValueError, match=r"'transformer\..*' in .* is damaged.*convert the model"):
        js.from_pretrained(tmp_path, mesh=mesh_of(SHARDED))
