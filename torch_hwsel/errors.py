"""The package's exceptions and its warning category."""


class HwselError(Exception):
    """Base class of the package's own errors."""


class UnknownBackendError(HwselError, ValueError):
    """A backend or device name that cannot be read."""


class NoDeviceError(HwselError, RuntimeError):
    """No device meets the request. The message lists each one, and why not."""


class HwselWarning(UserWarning):
    """The program goes on, but on a worse device or kernel than it could have."""
