"""Normalisation layers for inputs of any number of spatial dimensions."""

from medtta.norms.iabn import IABN
from medtta.norms.ttn import TTN

__all__ = ["IABN", "TTN"]
