"""Scans and labels: reading, pairing, preprocessing, and writing masks back."""
