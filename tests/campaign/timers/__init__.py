"""The campaign on delayed events and schedules: `python -m tests.campaign --time ...`.

`program` is each publisher and replica, `stage` holds them and their server, `conductor` deals
them some of the faults of `bank`, and `checker` judges their histories.
"""
