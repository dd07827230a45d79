"""A finished run as tables, figures and one HTML page. Nothing here needs torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["overlays", "plots", "sensitivity"])
