"""What works on a database with or without a watcher: charging, calibration, totals, statements and the audit."""
