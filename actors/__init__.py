"""The running system behind `eventbus`. Only `actors.supervision` is public."""
