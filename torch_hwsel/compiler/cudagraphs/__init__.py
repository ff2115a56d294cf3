"""Capture and replay of CUDA graphs. capture.py explains the idea."""
