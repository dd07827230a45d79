"""Metrics, paired statistics and their tables. Nothing here needs torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["comparison", "folders"])
