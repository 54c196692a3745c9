"""`python -m lmloom` is the `lmloom` command."""

from lmloom._cli.app import main

if __name__ == "__main__":
    main()
