"""Work beside reads and writes: compaction, warming, restores and copies."""
