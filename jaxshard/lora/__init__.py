"""LoRA: the adapters' layers, where they attach, merging them, and PEFT's conventions."""
