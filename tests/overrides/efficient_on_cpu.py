"""A stand-in on the CPU for torch's memory-efficient attention, which exists only on GPUs.

The same tests run against the real one on a GPU, which is what holds this to it.
"""

import functools
import math

import torch
import torch.nn.functional as F

OP = "_scaled_dot_product_efficient_attention"


class Generator:
    """A CUDA generator's offset, made from the CPU's state, so that seeds and checkpoints act on it."""

    def initial_seed(self):
        return 2**64 - 5

    def get_offset(self):
        with torch.random.fork_rng(devices=[]):
            return 4 * int(torch.randint(2**40, ()))

    def set_offset(self, offset):
        torch.manual_seed(offset)


def _product(a, b):
    """In float64, which no override takes."""
    return (a.double() @ b.double()).float()


def _scores(q, k, bias, causal, scale):
    scores = _product(q, k.mT) * scale + (0 if bias is None else bias)
    scores = scores.masked_fill(scores * math.log2(math.e) == -math.inf, -math.inf)
    return scores.masked_fill(~torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf) if causal else scores


def _kept(shape, seed, offset, chance):
    from hwsel_kernels.attention import dropout

    return dropout.reference(shape, seed, int(offset), chance) / (1 - chance) if chance else 1


def _reach(q, k, causal):
    """Under a causal mask it reads no key past the last query's block."""
    return min(k.shape[2], -(-q.shape[2] // 64) * 64) if causal else k.shape[2]


def _interleaved(t):
    return t.transpose(1, 2).contiguous().transpose(1, 2)


def _forward(q, k, v, bias, keeps_sums, chance=0.0, causal=False, *, scale=None):
    seed, offset = torch.tensor(-5), torch.tensor(Generator().get_offset())
    if chance:
        Generator().set_offset(int(offset) + -(-math.prod(q.shape[:3]) * k.shape[2] // 4) * 4)
    scores, n = _scores(q, k, bias, causal, scale or q.shape[3] ** -0.5), _reach(q, k, causal)
    unseen = (scores == -math.inf).all(-1)
    weights = scores.softmax(-1).masked_fill(unseen[..., None], 0) * _kept(scores.shape, seed, offset, chance)
    out = _product(weights[..., :n], v[:, :, :n])
    sums = F.pad(scores.logsumexp(-1).masked_fill(unseen, 0), (0, -q.shape[2] % 32), value=math.inf)
    return _interleaved(out), sums if keeps_sums else sums[..., :0].clone(), seed, offset


def _backward(grad, q, k, v, bias, out, sums, seed, offset, chance, wanted, causal=False, *, scale=None):
    if grad is None:
        return None, None, None, None
    scale, n, keys = scale or q.shape[3] ** -0.5, _reach(q, k, causal), k.shape[2]
    kept = torch.ones(()) * _kept((*q.shape[:3], keys), seed, offset, chance)
    kept, k, v = kept.expand(*q.shape[:3], keys)[..., :n], k[:, :, :n], v[:, :, :n]
    p = (_scores(q, k, bias, causal, scale) - sums[..., : q.shape[2], None]).exp()
    scores = p * (_product(grad, v.mT) * kept - (grad * out).sum(-1, keepdim=True))
    for_keys = _product(scores.mT, q) * scale, _product((p * kept).mT, grad)
    grads = _product(scores, k) * scale, *(F.pad(t, (0, 0, 0, keys - n)) for t in for_keys)
    return *map(_interleaved, grads), F.pad(scores, (0, -keys % 16))[..., :keys] if wanted[3] else None


@functools.cache
def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl(OP, _forward, "CPU")
    library.impl(f"{OP}_backward", _backward, "CPU")
    return library


def attend(q, k, v, mask=None, dropout=0.0, causal=False):
    """`scaled_dot_product_attention` as it runs on a GPU, for arguments that the memory-efficient op takes."""
    if q.device.type != "cpu":
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        mask = mask.expand(*q.shape[:3], k.shape[2])
    return getattr(torch.ops.aten, OP)(q, k, v, mask, True, dropout, causal)[0]
