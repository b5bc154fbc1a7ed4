"""One way to a site's data, in a database or at a watcher, for the commands, the routes and the Python API."""
