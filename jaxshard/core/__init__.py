"""What every other package builds on: parameter specs, pytrees, errors and checks of input."""
