"""`python -m embertier` is the command `embertier`."""

from embertier.cli.main import main

main()
