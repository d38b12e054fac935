"""Speed and memory as ratios beside peers, and correctness. Run `python -m benchmarks`."""
