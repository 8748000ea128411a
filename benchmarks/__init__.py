"""Speed, hit rate and memory, each beside its peer in the same run. All data is synthetic."""
