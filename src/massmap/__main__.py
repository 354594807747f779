"""``python -m massmap``."""

from massmap.cli import main

if __name__ == "__main__":
    main()
