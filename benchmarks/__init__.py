"""Speed and memory, as ratios beside peers. Run `python -m benchmarks`."""
