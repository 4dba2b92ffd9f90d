"""Times every op beside its fastest peers. Run `python -m benchmarks --help` in the checkout."""
