"""`python -m asyncrl`."""

from asyncrl.run.cli import main

if __name__ == "__main__":
    main()
