"""A seeded fault campaign on real brokers: `python -m tests.campaign --help`.

`cast` says which programs run, and `program` is each of them. `stage` holds the brokers, proxies
and processes, `faults` and `holdups` do them harm, and `conductor` runs it all. Every process
writes a `history`, and so does a `wiretap`. `checker` reads them, with the help of `order`,
`progress` and `usage`. The package `bank` is the campaign on databases, `timers` is that on
delayed events and schedules, and `partitions` that on partitioned groups. Their programs build on
`chores`.
"""
