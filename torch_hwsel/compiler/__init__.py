"""`hw.compile`: run a model through Dynamo and a compiler, wherever that gives what eager mode would.

docs/architecture.md follows one call through these folders.
"""
