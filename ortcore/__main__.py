"""`python -m ortcore` is the `ortcore` command."""

from ortcore._tools.cli import main

if __name__ == "__main__":
    main()
