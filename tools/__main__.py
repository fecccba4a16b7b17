"""`python -m tapgate.tools` is `tapgate`."""

from tapgate.tools.cli import main

main(prog_name="tapgate")
