"""Dynamo: its frames, its guards and its graph breaks."""
