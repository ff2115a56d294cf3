"""What the public classes of this folder ask of the real machine. The package's `__init__` says who answers."""

from collections.abc import Callable
from typing import Any, Protocol


class Host(Protocol):
    def current_machine(self) -> Any: ...

    def device_count(self, backend: Any) -> int: ...

    def external_type(self) -> str | None: ...

    def torch_device(self, device: Any) -> Any: ...


find: Callable[[], Host]
