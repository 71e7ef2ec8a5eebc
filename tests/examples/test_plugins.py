import subprocess
import sys

from tests.examples.helpers import EXAMPLES


def test_plugins_change_refuse_and_follow_posts():
    output = subprocess.check_output([sys.executable, EXAMPLES / "plugins.py"], text=True)
    assert output.splitlines() == [
        "Published: Apples, pears... (2 words)",
        "That was your first post!",
        "Preview: Apples, pears...",
        "Refused: it is all capitals and it has a link",
        "Published: Plums are ripe (3 words)",
    ]
