"""lowtide's benchmarks. Each is a subcommand of `scripts/benchmark.sh`, and `__main__.py` lists them."""
