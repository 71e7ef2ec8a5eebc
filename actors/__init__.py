"""The running system behind `eventbus`. Only `actors.supervision` is public.

docs/architecture.md follows one event through these modules, from `publish` to its ack.
"""
