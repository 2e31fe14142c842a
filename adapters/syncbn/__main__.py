"""`python -m syncbn`, for launchers that start Python themselves."""

from syncbn_adapters._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
