"""Snapshots in object storage. docs/format.md gives the layout."""
