"""One module for each area, found by its `COMPARISONS`.

A measurement imports its own library, so that no process carries another contender's.
"""
