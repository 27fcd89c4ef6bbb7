"""`python -m stridewise` is the `stridewise` command."""

from stridewise.cli import main

main()
