"""Code that runs in child processes. Each module has `probe(*args)`, which returns JSON data.

They are loaded as top-level modules, without torch_hwsel, so they cannot use relative imports.
"""
