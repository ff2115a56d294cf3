"""NVIDIA's and AMD's cards. `GraphPool` refuses to capture on the latter."""

from ... import _torch_private as private
from ..cudagraphs.graph_pool import GraphPool
from . import inductor
from .backend import Backend

BACKEND = Backend(inductor.compile, private.start_inductors_workers, GraphPool, skips_work=True)
