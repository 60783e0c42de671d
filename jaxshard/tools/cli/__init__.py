"""The `jaxshard` command: arguments and printing. JAX is imported only once a command runs."""
