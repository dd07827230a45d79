"""nnU-Net v2 results folders, run through nnunetv2's own code."""
