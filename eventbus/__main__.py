"""`python -m eventbus`."""

from eventbus.cli import main

if __name__ == "__main__":
    main()
