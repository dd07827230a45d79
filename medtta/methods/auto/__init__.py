"""The default method."""

from medtta.methods.auto.method import Auto

__all__ = ["Auto"]
