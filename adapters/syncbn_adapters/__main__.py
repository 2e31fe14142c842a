"""`python -m syncbn_adapters`, the same as `syncbn`."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
