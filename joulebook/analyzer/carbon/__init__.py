"""The grid's carbon intensity."""
