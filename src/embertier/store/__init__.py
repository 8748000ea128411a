"""Tables, tiers, cache policy, segments and commits. It knows nothing of search or training."""
