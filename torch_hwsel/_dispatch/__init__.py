"""From a call in torch's dispatcher to a plan. docs/architecture.md follows one call through it."""
