"""Products in which each tile of rows has a matrix of its own, as a mixture's experts need."""
