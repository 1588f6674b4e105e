"""The default detector. `detector` runs the signals, whose modules are named for their tests.

`cohort`, `probe_predictions` and `row_correlation` hold the statistics that the signals share.
"""
