"""Choosing and fine-tuning a model for one site."""
