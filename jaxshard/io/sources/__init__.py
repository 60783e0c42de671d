"""Finding a checkpoint: in a folder, in a file, or on the Hugging Face hub."""
