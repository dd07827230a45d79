"""A user's own MONAI transforms as preprocessing, with the way back to the scan's grid."""
