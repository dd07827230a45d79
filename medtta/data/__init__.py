"""Scans and labels: reading, pairing, and writing masks back."""
