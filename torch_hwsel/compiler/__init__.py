"""`hw.compile`: run a model through Dynamo and a compiler, wherever that gives what eager mode would.

A call passes through these, from the outside in:

- `routing` sorts calls into kinds, and decides by count when a kind is worth compiling.
- `frames` runs a call under Dynamo. A frame that is new, or that cannot be compiled, runs as plain Python. `misreads`
  breaks the graph where Dynamo would get Python wrong, and `guards` adds to Dynamo's own.
- `graphs` takes each graph that Dynamo finds, and `cuts` divides it into segments. Each has one differentiable result,
  so the autograd graph keeps every dependency that the script can observe. `channels_last` makes the cuts cheap in a
  convolutional net.
- `analysis` runs a segment on fake tensors, and `targets` has the compiler for its device. `attention` and `kernels`
  put our kernels into its graph, and `precompile` starts Triton on them.
- `spans` joins segments again, and `replays` decides when a span is captured. `recordings` holds its CUDA graphs, and
  `buffers` copies tensors to and from them. `other_threads` keeps the script's threads out of a capture.
- `segments` waits for the compilers and runs their code. `recompute` answers a backward pass that asks for more.
- `check` compares that code with the graph's `forms` in torch's own ops, and a replay with the code. `comparison` does
  so by `sketches` of the tensors, and `rounding` finds out how far they may differ.
"""
