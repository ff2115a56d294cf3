"""Whole training steps: a compiled function that also calls `backward`, clips, and steps an optimizer.

A trace goes on past those calls, and leaves `markers.py`'s nodes for them. They are taken out of the graph, and become
*actions* that follow it. `step.py` runs those as the script would have, or replays the graph and its actions as one
CUDA graph. `plan.py` has that graph's buffers, and `optimizers.py` the steps that it can hold. The checks of
`torch.distributions` are put off in the same way, by `validation.py`.
"""
