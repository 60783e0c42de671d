"""Reading and writing PEFT's adapter folders."""
