"""Starting, waiting and stopping."""
