"""Events that commit with the application's data. Only a bus with a database imports this.

`connections` runs statements in the application's transactions, and `database` has the statements.
`publish` is `publish(transaction=)`, `inbox` is `subscribe(transaction=)`, and `outbox` passes on
what was committed for a broker that is not the database.
"""
