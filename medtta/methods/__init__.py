"""The adaptation methods. They know tensors only, and never see a label."""

from medtta.moved import submodules_of

__getattr__ = submodules_of(__name__)
