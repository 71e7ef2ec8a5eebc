"""The campaign on databases, in which handlers move money: `python -m tests.campaign --sql ...`.

`ledger` has the application's tables, and `program` is each publisher and member. `stage` holds
the servers and proxies, `faults` does the harm, and `conductor` runs it all. At the end it copies
the tables into its history, and `checker` judges them.
"""
