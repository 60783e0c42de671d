"""Attention and the ragged dot. Each has several back ends, and `selection` chooses among them."""
