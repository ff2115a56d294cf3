"""Which device to run on.

Each folder imports only those before it: `policy`, `discovery`, `sharing`, `selection`, `launch`. Importing them does
not import torch. The functions that need it do.
"""
