"""The public `open`, `Store` and `Table`: a thin facade that checks arguments."""
