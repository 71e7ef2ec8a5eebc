"""Index a document once its edits have paused for a second, however many there were."""

from eventbus import Bus

bus = Bus()


@bus.on("documents.edited")
def postpone(event):
    # Each edit takes the place of the event that waits for the same document.
    name = event.data["name"]
    bus.publish("documents.settled", event.data, id=f"index-{name}", delay=1, replace=True)


if __name__ == "__main__":
    with bus, bus.stream("documents.settled") as settled:
        for version in range(1, 6):
            for name in ("menu", "prices"):
                bus.publish("documents.edited", {"name": name, "version": version})
        for _ in range(2):
            print("indexing {name} at version {version}".format(**settled.get(30).data))
