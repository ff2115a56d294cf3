"""The decode loop, for transformers' `generate`. Only `hook.py` may be imported before transformers has been.

`loop.py` stands in for transformers' loop of greedy search and sampling. `prompt.py` fills transformers' own cache. For
each later token `forwards.py` runs the model as transformers would, or takes the step in `step.py`. It can change
between the two at any token. `inputs.py` says which arguments that step can take. It runs over the cache in `cache.py`,
whose tensors keep their sizes and addresses, in the buffers of `memory.py`.

A step over our cache is first a CUDA graph of eager mode's kernels, and later compiled: `variant.py` decides. Such a
graph has no guards. So `python_state.py` sees whose Python it would bypass, and what that Python could read.
`choice.py` picks the token, with `bans.py`. `decoder.py` keeps a model's graphs and memory between calls.
"""
