"""Judging a mask without labels. It knows tensors only."""
