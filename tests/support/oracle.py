"""PyTorch transformers, the reference. It is imported late: other tests run without it."""

import copy
import functools
import json
import tempfile

import numpy as np
import transformers

from tests.support import assert_close, config_for

_FOLDERS = tempfile.TemporaryDirectory()


def randomise(model, deviation=0.2):
    """Gives every tensor a value that matters: transformers starts biases at 0 and norms at 1."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data = is_gain + deviation * noise
    for module in model.modules():
        # Qwen3.5 adds 1 to these gains. At 2, its attention would magnify rounding several times.
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            module.weight.data -= 1
        elif hasattr(module, "A_log"):  # so that a state outlasts a few tokens
            module.A_log.data -= 3
    return model.eval()


def random_model(architecture, **overrides):
    import torch

    config = config_for(architecture, attn_implementation="eager", **overrides)
    torch.manual_seed(0)  # for buffers, such as SAM 2's Fourier matrix
    model = getattr(transformers, architecture)(config)
    text = getattr(model, "language_model", model)
    if not getattr(text.config, "scale_decoder_outputs", True):  # as Flan-T5; transformers ties it
        text.lm_head.weight = copy.deepcopy(text.lm_head.weight)
    return randomise(model)


def checkpoint(architecture, **overrides):
    """A `random_model`, which the tests share, and the folder that transformers saved it in."""
    return _checkpoint(architecture, json.dumps(overrides, sort_keys=True))


@functools.cache
def _checkpoint(architecture, overrides):
    model = random_model(architecture, **json.loads(overrides))
    folder = tempfile.mkdtemp(dir=_FOLDERS.name)
    model.save_pretrained(folder)
    return model, folder


def call(model, batch, **options):
    """Calls a PyTorch model, or its `generate`, on a batch of NumPy arrays."""
    import torch

    def tensor(array):
        if isinstance(array, bool):
            return array
        array = np.array(array)
        return torch.from_numpy(array.astype("f") if array.dtype == np.float64 else array)

    return model(**{name: tensor(array) for name, array in batch.items()}, **options)


def numpy(tensor):
    return tensor.detach().float().numpy().copy()


def loss_and_grads(model, batch, loss_of=lambda output: output.loss):
    model.zero_grad()
    loss = loss_of(call(model, batch))
    loss.backward()
    grads = {name: numpy(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    return loss.item(), grads


def assert_same_gradients(found, expected):
    """`assert_close` for two pairs of a loss and its gradients, some of which are truly zero.

    Those hold only rounding, so they must just be small. They are the gradients of unused
    parameters, for which PyTorch gives none, and of a key's bias, which the softmax cancels.
    """
    (loss, grads), (their_loss, theirs) = found, expected
    largest = max(abs(grad).max() for grad in theirs.values())
    zero = [
        name for name in grads if name not in theirs or name.endswith(("k_proj.bias", "key.bias"))
    ]
    for name in zero:
        assert abs(grads[name]).max() <= (1e-5 * largest if name in theirs else 0), name
    rest = ({name: g for name, g in side.items() if name not in zero} for side in (grads, theirs))
    assert_close(*zip((loss, their_loss), rest, strict=True))


def reopen(folder, architecture):
    """Loads a folder, which must have no missing or unexpected key."""
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model
