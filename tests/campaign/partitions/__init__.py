"""The campaign on partitioned groups: `python -m tests.campaign --partitions ...`.

`program` is each member, `stage` holds them, their servers and the publisher, `faults` does them
harm, `conductor` runs it all, and `checker` judges their histories.
"""
