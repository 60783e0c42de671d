"""What `jaxshard doctor` examines. JAX runs only in other processes, so it may be broken."""
