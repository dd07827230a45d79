"""A finished run as tables, figures and one HTML page. Nothing here needs torch."""

from medtta.moved import submodules_of

__getattr__ = submodules_of(__name__)
