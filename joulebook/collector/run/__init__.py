"""Runs one command, and samples its process tree as a job."""
