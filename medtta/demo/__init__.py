"""A simulated cross-site study that needs no download."""

from medtta.demo.study import prepare_demo

__all__ = ["prepare_demo"]
