"""A training step over a store: its batch, its gradients, the vocabulary and expiry."""
