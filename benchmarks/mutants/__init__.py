"""Faults planted in our generated kernels: how many does the judge reject?"""
