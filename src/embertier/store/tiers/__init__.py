"""Where rows are: on the GPU, in RAM, in Redis and on disk."""
