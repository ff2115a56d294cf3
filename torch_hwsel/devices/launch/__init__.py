"""Starting work on chosen devices: `hwsel run`, visibility masks and process groups."""
