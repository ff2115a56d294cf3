"""From a call in torch's dispatcher to a plan. docs/architecture.md follows one call through it."""

# Importing torch sets off the registration of our ops. That must come before any module here is half imported.
import torch  # noqa: F401
