"""A user's own MONAI transforms as preprocessing, with the way back by their inverses."""
