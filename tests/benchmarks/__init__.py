"""The bus beside its peers: `python -m tests.benchmarks --help`."""
