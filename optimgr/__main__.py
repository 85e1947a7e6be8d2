"""`python -m optimgr`."""

from optimgr._bench.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
