from . import nn
from .fp32 import fast_fp32
from .ops import kernel_for
