"""Models in and out.

The entry points are `load.py`, `save.py`, `state_dict.py`, `convert.py` and `verify.py`.

A loaded weight: `sources/` finds the checkpoint, and `formats/` opens its files as `Tensor`s, which
are read only on demand (`foreign/` first renames those of other libraries). `metadata/` builds the
config, `weights/names.py` matches each tensor with a parameter, and `weights/parameters.py` reads
each device's slice of it.

A saved folder: `weights/parameters.py` presents the parameters as `Tensor`s, `metadata/` makes the
JSON files, and `output/tokenizer.py` chooses the tokenizer. `output/folder.py` has `formats/` write
them into a hidden folder, whose files `output/atomic.py` then moves into place.
"""
