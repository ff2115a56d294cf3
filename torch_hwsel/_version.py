"""The package's version. It moves with each release, whose changes CHANGELOG.md lists."""

__version__ = "0.3.0"
