"""The public calls that discover, decide and claim, and those that take any device."""
