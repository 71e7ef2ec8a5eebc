"""Judges the tables that a campaign leaves, and its history. It has no I/O."""

from collections import Counter

from tests.campaign.bank.ledger import ACCOUNTS, OPENING_BALANCE, REBATE
from tests.campaign.checker import Life
from tests.campaign.strikes import StrikeChecker


class BankChecker(StrikeChecker):
    """The table `transfers` says which events were committed.

    A transfer is in flight once it has committed, until a handler has got through its rebate.
    """

    def __init__(self) -> None:
        super().__init__()
        self._arrived: set[str] = set()
        self._committed: set[str] = set()
        self._rolled_back: set[str] = set()
        self._interrupted: set[str] = set()
        self._has_tables = False

    def conclude(self) -> None:
        if not self._has_tables:
            self._flag("campaign broke off", "the tables were never read")
        super().conclude()

    def _on_dying(self, life: Life, kind: str) -> None:
        if not life.doomed:  # Two of its threads may get that far.
            life.doomed = True
            self._on_struck(life, kind)

    def _on_committed(self, life: Life, ids: list[str]) -> None:
        self._committed.update(ids)
        self.in_flight.update(id for id in ids if id not in self._arrived)
        self.counts["commits of several events"] += len(ids) > 1

    def _on_rolled_back(self, life: Life, what: str, ids: list[str]) -> None:
        self._rolled_back.update(ids)
        self.counts[f"rolled back with a {what}"] += len(ids)

    def _on_interrupted(self, life: Life, ids: list[str]) -> None:
        self._interrupted.update(ids)

    def _on_arrived(self, life: Life, id: str) -> None:
        self._arrived.add(id)
        self.in_flight.discard(id)

    def _on_failed(self, life: Life, group: str) -> None:
        self.counts[f"{group} failed once"] += 1

    def _on_duplicate(self, life: Life) -> None:
        self.counts["repeats stopped by the inbox"] += 1

    def _on_tables(
        self, life: Life, accounts: list, transfers: list, effects: list, left: dict[str, int]
    ) -> None:
        self._has_tables = True
        ids = {id for id, *_ in transfers}
        self.counts["transfers committed"] = len(ids)
        self.counts["effects"] = len(effects)
        self.counts["interrupted and rolled back"] = len(self._interrupted - ids)
        self.counts["interrupted but committed"] = len(self._interrupted & ids)
        if not ids:
            self._flag("campaign broke off", "no transfer was committed")
        for id in sorted(self._committed - ids):
            self._flag("commit undone", f"{id} was committed, and has no row")
        for id in sorted(self._rolled_back & ids):
            self._flag("rollback undone", f"{id} was rolled back, and has a row")
        self._check_effects(ids, effects)
        self._check_money(dict(accounts), transfers)
        for queue, count in left.items():
            self._flag("left over", f"{count} in {queue}")

    def _check_effects(self, ids: set[str], effects: list) -> None:
        calls = {(id, call) for step, id, call in effects if step == "transfer"}
        times: Counter[tuple[str, str]] = Counter()
        for step, id, call in effects:
            if id not in ids:
                self._flag("rolled back", f"{step} {id} took effect, and was never committed")
            elif (id, call) not in calls:
                self._flag("rolled back", f"{step} {id} came of a call that never committed")
            else:
                times[step, id] += 1
        for id in sorted(ids):
            for step in ("transfer", "rebate"):
                if (count := times[step, id]) != 1:
                    self._flag("repeated" if count else "lost", f"{step} {id}: {count} effects")

    def _check_money(self, balances: dict[int, int], transfers: list) -> None:
        expected = dict.fromkeys(range(ACCOUNTS), OPENING_BALANCE)
        for _, payer, payee, amount in transfers:
            expected[payer] -= amount - REBATE
            expected[payee] += amount - REBATE
        if (total := sum(balances.values())) != (opening := ACCOUNTS * OPENING_BALANCE):
            self._flag("money", f"the accounts hold {total:,}, and began with {opening:,}")
        for account, balance in expected.items():
            if (found := balances.get(account)) != balance:
                self._flag("money", f"account {account} holds {found}, and should hold {balance}")
