"""Every use of private torch API by the ops, the router and the compiler: one module for each part of torch.

tests/test_private_api.py and tests/compiler/test_patches.py fail when one of them moves.
"""

# ruff: noqa: F403
from .aot import *
from .autograd import *
from .cuda import *
from .dispatcher import *
from .dynamo import *
from .dynamo_calls import *
from .dynamo_distributions import *
from .dynamo_tracing import *
from .dynamo_updates import *
from .fakes import *
from .fx import *
from .inductor import *
from .modules import *
from .patching import *
from .precision import *
from .tensors import *
from .transforms import *
