"""The command line, the doctor and the model summary."""
