"""What is stored: segments, manifests and tags, in a folder of some storage."""
