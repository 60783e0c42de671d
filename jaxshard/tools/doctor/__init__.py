"""`jaxshard doctor`. Only its child processes import JAX, so it can report a broken one."""
