"""What every method shares. It knows tensors only, and never sees a label."""

from medtta.adapter.base import Adapter, Settings
from medtta.adapter.gradient import GradientAdapter, GradientSettings

__all__ = ["Adapter", "GradientAdapter", "GradientSettings", "Settings"]
