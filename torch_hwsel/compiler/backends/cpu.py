"""The CPU. Inductor would turn convolutions to channels-last, where they have up to three times the rounding error."""

import functools

from . import inductor
from .backend import Backend

BACKEND = Backend(functools.partial(inductor.compile, layout_optimization=False), skips_work=True)
