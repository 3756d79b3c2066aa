"""The timing rules, each written once: plain functions over the arrays of `state`.

Small runs call them as they are, and large ones compiled. Read `seats` first, and follow what it calls.
"""
