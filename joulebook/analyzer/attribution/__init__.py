"""Turns samples into charges that add up to the meters exactly. docs/method.md has the method.

The work is done on whole columns, a slot at a time, because a watcher repeats it for every node every minute.
"""
