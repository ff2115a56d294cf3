"""Normalisation: `layer` along rows that fit in registers, and `channels` for batch and group norm."""
