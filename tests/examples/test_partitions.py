import contextlib
import re

from eventbus import Bus
from tests.examples.helpers import TIMEOUT, Program
from tests.support import wait_until


def test_balances_over_three_processes_depend_on_the_order(vhost4, tmp_path):
    bank = Program(tmp_path, "account_balances.py", EVENTBUS_BROKER=vhost4.url)
    accounts = ["ada", "alan", "barbara", "edsger", "grace", "ken"]
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(bank.work())
        wait_until(lambda: vhost4.queues().get("ledger.members", {}).get("consumers") == 3, TIMEOUT)
        bank.run("send", accounts[0], "+100", "-30", "-90", "+5")
        with Bus(vhost4.url) as bus:
            for amount in [100, -30, -90, 5, *[-75, 75] * 20]:
                for account in accounts[1:]:
                    bus.publish(
                        "accounts.changed", {"account": account, "amount": amount}, key=account
                    )
        wait_until(lambda: bank.log().count("worker ") >= 4 + 5 * 44, TIMEOUT, bank.log)
        expected = "".join(f"{account} 75\n" for account in accounts)
        wait_until(lambda: bank.run("balances") == expected, TIMEOUT, bank.log)
    assert re.findall("declines (.*) for", bank.log()) == ["-90"] * len(accounts)
