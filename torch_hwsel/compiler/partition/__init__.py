"""Splitting a graph into partitions, learning what each does, and finding those that are alike."""
