"""The state of torch that a graph reads besides its inputs: modes and random generators."""
