"""What runs on the host for every kernel: layouts, targets, tiles and the launch. `layout` needs no Triton."""
