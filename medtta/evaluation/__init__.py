"""Metrics, paired statistics and their tables. Nothing here needs torch."""

from medtta.moved import submodules_of

__getattr__ = submodules_of(__name__)
