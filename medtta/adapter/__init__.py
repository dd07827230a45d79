"""What every method shares. It knows tensors only, and never sees a label."""
