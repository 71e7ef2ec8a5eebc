"""Supervision for pykka actors: restarts, budgets, backoff, timers and ordered shutdown."""

from actors.supervision._actor import Actor, Exit, Setback, Started, Timer
from actors.supervision._policy import Backoff, Budget, Restart, Strategy
from actors.supervision._pykka import Ref
from actors.supervision._supervisor import Child, Escalation, Supervisor

__all__ = [
    "Actor",
    "Backoff",
    "Budget",
    "Child",
    "Escalation",
    "Exit",
    "Ref",
    "Restart",
    "Setback",
    "Started",
    "Strategy",
    "Supervisor",
    "Timer",
]
