"""Products in which each tile of rows has a matrix of its own: what a mixture of experts computes."""
