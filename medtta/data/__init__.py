"""Scans and labels: reading, pairing, preprocessing, and writing masks back."""

from medtta.moved import submodules_of

__getattr__ = submodules_of(__name__)
