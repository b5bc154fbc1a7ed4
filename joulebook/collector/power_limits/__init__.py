"""Holds this node's devices to the limit that the watcher leases it."""
