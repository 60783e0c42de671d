"""The model families: for each, the mathematics and a weight table."""
