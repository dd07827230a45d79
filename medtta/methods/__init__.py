"""The adaptation methods. They know tensors only, and never see a label."""
