"""The ragged dot of a mixture of experts: rows in groups, each group times its own matrix."""
