"""What users of release 0.1.0 depend on. Later code must pass these tests unchanged.

They use only the public interface, so the source can be renamed and moved. They allow additions,
such as a new optional parameter, status key, header or queue. They fail when something that was
released is removed, renamed or reordered, or gets another default.

A failure here means that an upgrade would break somebody's program: fix the source, not the test.
"""
