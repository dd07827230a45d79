"""Doing what a plan says, here or in other processes."""
