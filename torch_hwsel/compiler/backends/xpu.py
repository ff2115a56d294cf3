"""Intel's cards."""

from ... import _torch_private as private
from . import inductor
from .backend import Backend

BACKEND = Backend(inductor.compile, private.start_inductors_workers)
