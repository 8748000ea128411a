"""What the store needs of the operating system: locks, signals, threads, memory and limits."""
