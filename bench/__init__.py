"""The benchmark. `python -m bench --help` lists its options; docs/performance.md has the method."""
