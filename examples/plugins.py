"""A blog with plugins. `emit` calls them at once, on this thread, and returns their answers.

python examples/plugins.py
"""

from dataclasses import dataclass

from eventbus import Bus, Router, topic


# The hooks that the blog offers.
@topic("post.check")
@dataclass
class Check:
    """A plugin raises `ValueError` to refuse the post."""

    text: str


@topic("post.render")
@dataclass
class Render:
    """A plugin may change `text`, and may return a line for the footer."""

    text: str


@topic("post.published")
@dataclass
class Published:
    text: str


# A plugin is a router, and would be a module of its own. It needs the hooks, and no bus.
house_rules = Router(inline=True)


@house_rules.on(Check)
def no_shouting(post: Check):
    if post.text.isupper():
        raise ValueError("it is all capitals")


@house_rules.on(Check)
def no_links(post: Check):
    if "://" in post.text:
        raise ValueError("it has a link")


polish = Router(inline=True)


@polish.on(Render)
def ellipses(post: Render):
    post.text = post.text.replace(" etc", "...")  # Later plugins, and the blog, see this object.


@polish.on(Render)
def word_count(post: Render):
    return f"{len(post.text.split())} words"


@polish.on(Published, once=True)
def congratulate(post: Published):
    print("That was your first post!")


class Preview:
    """A window that follows the blog. Being subscribed does not keep it alive."""

    def __init__(self, bus):
        bus.subscribe(Published, self.show, inline=True, weak=True)

    def show(self, post: Published):
        print(f"Preview: {post.text}")


def publish(bus, text):
    refusals = ()
    try:
        bus.emit(Check(text))
    except* ValueError as group:  # Every check has run. Any other error is a bug, and goes on up.
        refusals = group.exceptions
    if refusals:
        print("Refused:", " and ".join(map(str, refusals)))
        return
    post = Render(text)
    footer = [line for line in bus.emit(post) if line is not None]
    print(f"Published: {post.text} ({', '.join(footer)})")
    bus.emit(Published(post.text))


if __name__ == "__main__":
    bus = Bus()  # It is never started: `emit` needs no thread.
    for plugin in (house_rules, polish):
        bus.include(plugin)

    preview = Preview(bus)
    publish(bus, "Apples, pears etc")
    publish(bus, "BUY AT HTTP://EXAMPLE.COM")
    del preview
    publish(bus, "Plums are ripe")
