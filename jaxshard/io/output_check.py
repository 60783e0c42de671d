"""Learning before a long run, and not after it, that its folder cannot be saved into."""

import os
import tempfile

from jaxshard.core.paths import local_path
from jaxshard.io.adapters.save import base_of
from jaxshard.io.folders import ADAPTER, MODEL, check_target
from jaxshard.io.formats import stores
from jaxshard.io.saved_files import files_of_model
from jaxshard.io.source import holds_model
from jaxshard.lora.adapters import adapted
from jaxshard.models.base import PretrainedModel
from jaxshard.sharding.processes import ProcessGroup


def check_output_folder(
    model: PretrainedModel, folder: str | os.PathLike, *, overwrite: bool = False
) -> None:
    """Raises now what saving the model there would raise after the training. It saves nothing.

    That is `save_lora` for a model with adapters, whose base it also looks for, and else
    `save_pretrained`. With several processes all must call this.
    """
    target, has_adapters = local_path(folder), bool(adapted(model))
    if has_adapters:
        base_of(model, target)

    def check() -> None:
        kind, source = (ADAPTER, None) if has_adapters else (MODEL, model.origin.folder)
        check_target(target, kind, overwrite, source)
        if not (has_adapters and holds_model(target)):  # whose tokenizer stays
            files_of_model(model, target, None, overwrite)
        nearest = next(path for path in (target, *target.absolute().parents) if path.exists())
        with stores.writing(target):
            tempfile.TemporaryFile(dir=nearest).close()

    ProcessGroup().first(check)
