"""How a bus is: as a value, as a drawing, and as events."""
