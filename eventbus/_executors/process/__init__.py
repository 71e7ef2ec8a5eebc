"""Runs a handler in worker processes, one for each Worker actor.

`parent` starts a process, makes calls in it and serves its requests. `child` is the program that
runs there. `protocol` is what goes between them, `slices` spares quick calls a round trip
each, and `logs` carries log records.
"""
