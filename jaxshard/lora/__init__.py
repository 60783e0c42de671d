"""LoRA adapters: their layers, where they attach, and merging them."""
