"""What every method shares. It knows tensors only, and never sees a label."""

from medtta.adapter.base import Adapter
from medtta.adapter.gradient import GradientAdapter
from medtta.adapter.settings import GradientSettings, Settings

__all__ = ["Adapter", "GradientAdapter", "GradientSettings", "Settings"]
