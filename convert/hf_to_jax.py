"""Hugging Face weights to an Orbax folder: python convert/hf_to_jax.py SRC OUT"""

import sys

from jaxshard.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
