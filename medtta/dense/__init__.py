"""Per-pixel parts that methods share. They know tensors only."""
