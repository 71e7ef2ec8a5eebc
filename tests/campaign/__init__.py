"""A seeded fault campaign on real brokers: `python -m tests.campaign --help`.

`cast` says which programs run, and `program` is each of them. `stage` holds the brokers, proxies
and processes, `faults` does them harm, and `conductor` runs it all. Every process writes a
`history`, and so does a `wiretap`. `checker` reads them, with the help of `order` and `usage`.
"""
