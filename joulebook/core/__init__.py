"""Records, units, errors, settings and the wire's formats, which every other package shares."""
