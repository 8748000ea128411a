"""Other programs' files of vectors and keys, read and written in batches."""
