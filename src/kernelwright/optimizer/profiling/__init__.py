"""Where a model's time goes, and how far that is from the device's limits.

A step runs three ways: timed with no profiler, recorded with no dispatch mode, and counted under
one. So no instrument disturbs what another measures.
"""
