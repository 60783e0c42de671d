"""An Orbax folder to Hugging Face weights: python convert/jax_to_hf.py SRC OUT"""

import sys

from jaxshard.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
