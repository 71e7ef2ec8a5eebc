"""The web console, and the HTTP routes for health, queues and dead letters."""
