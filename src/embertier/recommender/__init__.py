"""A trained two-tower model: what it stores, and its answers. None of this needs PyTorch."""
