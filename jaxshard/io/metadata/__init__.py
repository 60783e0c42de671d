"""The small files beside the weights: configs, generation settings, tokenizer and processor."""
