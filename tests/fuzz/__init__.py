"""Fuzzing of the project's own parsers: `python -m tests.fuzz --help`.

`targets` says what must hold for any input, and `seeds` gives each target its first inputs.
`excess` holds input that is past the stated limits.
"""
