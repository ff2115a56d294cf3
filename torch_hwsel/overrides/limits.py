"""The sizes from which `accelerate` takes each kind of work, on a card whose tuning record has none."""

# Chosen on an H200. Attention counts the multiply-adds of Q @ K.T, matmuls and convolutions all of theirs, the loss
# its logits, and a norm its elements.
DEFAULT = {
    "odd product": 2**33,
    "attention": 2**29,
    "layer norm": 2**23,
    "group norm": 2**24,
    "batch norm": 2**23,
    "loss": 2**25,
    "depthwise": 2**26,
}
