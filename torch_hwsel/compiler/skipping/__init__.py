"""Work that nobody reads is skipped: a batch's padding, and the logits that a loss only sums up.

`flat` turns Dynamo's graph into plain data flow. `head` fuses the last layer with its loss. `tokens` proves which ops
treat each position on its own, and `packing` runs those on the real positions alone, laid end to end by a `layout`.
`choices` lists each `variant` that this allows, an `attempt` checks and runs one, and `route` picks it for each call.

An output that was skipped is a `lazy` tensor. Reading it makes `redo` run the call again in full, with the random
numbers of the first time and the `weights` as they then were.
"""
