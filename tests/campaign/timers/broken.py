"""Buses whose timers are broken on purpose, so that the checker can be seen to catch each."""

import os

from eventbus import Bus


class Hurries(Bus):
    """Events wait for half of their delay."""

    def publish(self, *arguments, delay=None, **options):
        return super().publish(*arguments, delay=delay and delay / 2, **options)


class Forgets(Bus):
    """Some events wait for longer than any campaign."""

    def publish(self, *arguments, delay=None, **options):
        return super().publish(
            *arguments, delay=86_400 if delay and delay < 1 else delay, **options
        )


class CancelsNothing(Bus):
    """It says that it has."""

    def cancel(self, id):
        return True


class SkipsTicks(Bus):
    """Ticks that fall while no replica runs are dropped."""

    def schedule(self, *arguments, **options):
        return super().schedule(*arguments, **options | {"missed": "skip"})


class TicksAlone(Bus):
    """No process takes another for its replica."""

    def schedule(self, *arguments, **options):
        if timers := self._timing.database:
            timers.attached.writer.scope = str(os.getpid())
        return super().schedule(*arguments, **options)


BROKEN = {
    "early": Hurries,
    "lost": Forgets,
    "cancel": CancelsNothing,
    "gaps": SkipsTicks,
    "replicas": TicksAlone,
}


def bus_for(broken: list[str]) -> type[Bus]:
    flaws = tuple(flaw for name, flaw in BROKEN.items() if name in broken)
    return type("BrokenBus", flaws, {}) if flaws else Bus
