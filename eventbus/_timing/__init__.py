"""Delayed events and schedules. A bus imports this when it first has one.

Start reading at `assembly`, which chooses where delayed events wait: in a `database`, in RabbitMQ
or in `memory`. The `scheduler` publishes ticks, and records their `progress`.
"""
