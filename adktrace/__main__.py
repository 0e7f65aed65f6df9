"""`python -m adktrace` is the `adktrace` command."""

from adktrace.cli.main import main

main()
