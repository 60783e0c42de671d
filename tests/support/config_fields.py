"""Shows that each config field that transformers reads is honoured, refused or without effect.

An `Audit` is one tiny model with many fields changed at once, so ours compiles once. That each
change matters is shown on PyTorch alone, by leaving it out. A sub-config's field has a dotted name,
such as "vision_config.hidden_act". For each family:

    @pytest.mark.parametrize("audit", AUDITS, ids=str)
    def test_fields(audit, tmp_path):
        audit.check(tmp_path)

    def test_no_field_is_missed():
        assert unlisted(AUDITS) == set()
"""

import copy
import dataclasses
import fnmatch
import functools
import json
import sys
from collections.abc import Mapping, Sequence
from unittest import mock

import jax
import numpy as np
import pytest
import transformers

import jaxshard as js
from jaxshard.layers import Dropout
from tests.support import assert_close, loss_and_grads, oracle, relative_error, wide

# The same for all families. None bears on the numbers that a loaded model gives for a batch.
GENERAL = {
    "are refused on loading": ("per_layer_config", "quantization_config"),
    "name the checkpoint": ("architectures", "auto_map", "name_or_path", "transformers_version"),
    "name classes": ("id2label", "label2id"),
    "choose outputs": ("output_attentions", "output_cross_attentions", "output_hidden_states"),
    "choose how to run": ("dtype", "gradient_checkpointing", "return_dict", "use_cache"),
    "start new weights": ("init_std", "initializer_factor", "initializer_range"),
    "serve generate": ("bos_token_id", "eos_token_id"),
    "serve other families": (
        *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
        *("attention_chunk_size", "kv_sharing_modes"),
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audit:
    """One model, whose config.json holds `honoured`, `inert`, `given` and `dropout`.

    Args:
        batch: The call's arguments, the same for both libraries.
        honoured: Each changes PyTorch's tensors or results, and ours follow.
        inert: PyTorch's results are the same without them.
        given: What the model needs besides. These count as unlisted.
        dropout: Rates. In training, both libraries drop arrays of the same sizes at each.
        refused: Each, added alone, makes loading raise a ValueError that names it.
        elsewhere: Globs for fields that other tests cover, each with where.
        outputs: The fields of the output that are compared.
        gradients: Compares the loss and its gradients in their place, and an export's loss.
    """

    architecture: str
    batch: Mapping
    honoured: Mapping
    inert: Mapping = dataclasses.field(default_factory=dict)
    given: Mapping = dataclasses.field(default_factory=dict)
    dropout: Sequence[str] = ()
    refused: Mapping = dataclasses.field(default_factory=dict)
    elsewhere: Mapping = dataclasses.field(default_factory=dict)
    outputs: Sequence[str] = ("logits",)
    gradients: bool = False

    def __str__(self):
        return self.architecture

    @property
    def fields(self):
        rates = {name: (number + 1) / 16 for number, name in enumerate(self.dropout)}
        return {**self.given, **self.honoured, **self.inert, **rates}

    def check(self, folder):
        theirs = oracle.randomise(self._build(self.fields))
        theirs.save_pretrained(folder)
        expected = self._results(theirs)
        idle = [name for name in self.honoured if not self._matter([name], theirs, expected)]
        assert idle == [], "These values change nothing in PyTorch, so they test nothing."
        assert not self._matter(self.inert, theirs, expected), "A field is not inert."

        ours = self._load(folder, self.fields)
        if self.gradients:
            rotates = hasattr(theirs.config, "rope_parameters")  # a key's bias then has a gradient
            compare = assert_close if rotates else oracle.assert_same_gradients
            compare(loss_and_grads(ours, self.batch), expected)
            js.save_pretrained(ours, folder / "export")
            reopened = oracle.reopen(folder / "export", self.architecture)
            assert_close(self._results(reopened)[0], expected[0])
        else:
            found = jax.jit(lambda model: [model(**self.batch)[name] for name in self.outputs])
            assert_close(found(ours), expected)
        if self.dropout:
            dropped = _dropped_by_pytorch(theirs, self.batch)
            assert {rate for rate, _ in dropped} >= {self.fields[name] for name in self.dropout}
            assert _dropped_here(ours, self.batch) == dropped
        for name, value in self.refused.items():
            with pytest.raises(ValueError, match=name.split(".")[-1]):
                self._load(folder, self.fields | {name: value})

    def fields_read(self):
        """What the config classes declare, and whatever else a step of training looks up."""
        config, seen = self._config(self.fields), set()
        prefixes = dict(_prefixes(config, ""))
        parts = {name for prefix in prefixes.values() for name in prefix.split(".")}
        look_up = transformers.PreTrainedConfig.__getattribute__

        def spy(part, name):
            if not sys._getframe(1).f_code.co_filename.endswith("configuration_utils.py"):
                seen.add((type(part), name))
            return look_up(part, name)

        with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", spy):
            oracle.call(getattr(transformers, self.architecture)(config).train(), self.batch)
        declared = {(kind, name) for kind in prefixes for name in _own_fields(kind)}
        return {
            prefixes[kind] + kind.attribute_map.get(name, name)
            for kind, name in declared | {pair for pair in seen if _is_field(*pair)}
            if name not in parts
        }

    def _content(self, fields):
        kind = getattr(transformers, self.architecture).config_class
        content = {"model_type": kind.model_type, "architectures": [self.architecture]}
        for name, value in copy.deepcopy(fields).items():
            *parts, key = name.split(".")
            functools.reduce(lambda at, part: at.setdefault(part, {}), parts, content)[key] = value
        return content

    def _config(self, fields):
        kind = getattr(transformers, self.architecture).config_class
        return kind.from_dict(self._content(fields), attn_implementation="eager")

    def _build(self, fields):
        return getattr(transformers, self.architecture)(self._config(fields)).eval()

    def _load(self, folder, fields):
        (folder / "config.json").write_text(json.dumps(self._content(fields)))
        return js.from_pretrained(folder)

    def _results(self, model):
        if self.gradients:
            return oracle.loss_and_grads(model, self.batch)
        output = oracle.call(model, self.batch)
        return [oracle.numpy(output[name]) for name in self.outputs]

    def _matter(self, names, model, results):
        """Whether PyTorch's model is another one without these fields, or none at all."""
        import torch

        fields = {name: value for name, value in self.fields.items() if name not in names}
        try:
            with torch.device("meta"):  # a default size may be billions of weights
                if _shapes(self._build(fields)) != _shapes(model):
                    return True
            other = self._build(fields)
            other.load_state_dict(model.state_dict())
            pairs = zip(*map(jax.tree.leaves, (self._results(other), results)), strict=True)
        except Exception:  # such as a default head count that does not divide this width
            return True
        return any(np.shape(a) != np.shape(b) or relative_error(a, b) > 1e-3 for a, b in pairs)


def cases(families, usual):
    """Every audit, for `parametrize`. Those of architectures not in `usual` are marked wide."""
    audits = [audit for family in families.values() for audit in family]
    return [audit if audit.architecture in usual else wide(audit) for audit in audits]


def unlisted(audits):
    """The fields that transformers reads for these models of one family, and no audit lists."""
    general = [name for names in GENERAL.values() for name in names]
    listed = [pattern for name in general for pattern in (name, f"*.{name}")]
    for audit in audits:
        listed += [*audit.honoured, *audit.inert, *audit.dropout, *audit.refused, *audit.elsewhere]
    read = {name for audit in audits for name in audit.fields_read()}
    return {name for name in read if not any(fnmatch.fnmatch(name, each) for each in listed)}


def _prefixes(config, prefix):
    """The class of a config and of each part in it, with the start of its fields' names."""
    yield type(config), prefix
    for name in config.sub_configs:
        yield from _prefixes(getattr(config, name), f"{prefix}{name}.")


def _own_fields(kind):
    shared = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return {field.name for field in dataclasses.fields(kind)} - shared


def _is_field(kind, name):
    """Not a method, a constant of the class, or private: something that config.json can set."""
    if name in {field.name for field in dataclasses.fields(kind)}:
        return True
    settable = not hasattr(kind, name) or getattr(getattr(kind, name), "fset", None) is not None
    return settable and not name.startswith("_")


def _shapes(model):
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _dropped_by_pytorch(model, batch):
    """The rate and the array's size at each dropout."""
    with mock.patch("torch.nn.functional.dropout", side_effect=lambda x, *_, **__: x) as dropout:
        oracle.call(model.train(), batch)
    calls = ((a[1] if a[1:] else named["p"], a[0].numel()) for a, named in dropout.call_args_list)
    return {(rate, size) for rate, size in calls if rate}


def _dropped_here(model, batch):
    model.train()
    with mock.patch.object(Dropout, "draw", autospec=True, side_effect=Dropout.draw) as draw:
        jax.eval_shape(lambda model: model(**batch), model)
    return {(site.rate, int(np.prod(shape))) for (site, shape), _ in draw.call_args_list}
