"""Which calls are compiled, and when."""
