"""An adapter, its memory and its queue: all that calls wgpu itself."""
